"""What patches are built from: edits, per-thread state and locks. Nothing here names a fault."""
