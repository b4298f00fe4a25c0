"""What a long run depends on, on the CPU: reading many rows, flat memory, and the pause to save.

python benchmarks/long_run.py [--rows N ...] [--steps N] [--only PART ...]

It needs psutil, and builds its target with `tests/dflash/tiny.py`'s shapes at larger widths.
"""
