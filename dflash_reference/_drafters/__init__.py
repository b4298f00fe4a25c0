"""Drafters and their losses, with one folder for each architecture: no threads or files."""
