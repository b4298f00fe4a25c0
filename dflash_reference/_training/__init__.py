"""A training run: its plan, threads, optimizer, checkpoints and logs."""
