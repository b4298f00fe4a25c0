"""Threads and the queue between them."""
