"""Every setting as a dataclass field, with its help and limits. Nothing here imports torch."""
