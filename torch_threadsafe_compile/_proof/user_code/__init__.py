"""What the `check_threads` fixture does. `check.py` has the order of the runs."""
