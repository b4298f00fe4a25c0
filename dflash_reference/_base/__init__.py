"""Errors, files, devices, heartbeats and plain results: what every other folder may use."""
