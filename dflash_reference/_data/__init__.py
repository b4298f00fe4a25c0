"""From files of rows to token sequences on disk, and their order."""
