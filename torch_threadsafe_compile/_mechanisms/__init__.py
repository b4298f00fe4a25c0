"""What patches are built from: edits, per-thread state and locks. Nothing here names a fault.

Which to use, by the kind of state:

- A module's global: `per_thread_globals`.
- An attribute that is replaced for a while: `push_overlay` and `pop_overlay`, or
  `assignments_per_thread`.
- Touched by tracers alone: `WrapFunction` with `GlobalLockGuard().around`.
- Set and restored by a block: a row in `_patches/block_globals.py`, or for state in C++ in
  `_patches/serialized_blocks.py`.
- Needed in autograd's threads too: `inherited.py`.
"""
