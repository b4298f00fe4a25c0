"""Threads, processes, and what passes between them."""
