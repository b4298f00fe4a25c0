"""A run over its whole life: its folder, checkpoints and logs, and how it stops and goes on."""
