"""Shows plain data: progress in a terminal, and an HTML page with no network or script."""
