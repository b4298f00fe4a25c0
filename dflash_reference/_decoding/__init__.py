"""Speculative decoding, and measuring it."""
