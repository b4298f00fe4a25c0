"""One module for each command: its settings, its public function, and what it prints.

Each checks what it can before the slow import of torch, so none imports that at its top.
"""
