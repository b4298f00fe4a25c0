"""From a file of conversations to token sequences, and their order."""
