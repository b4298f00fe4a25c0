"""The target rewrites a dataset's answers, in this process or through a server."""
