"""The drafter and its loss: tensors only, no threads or files."""
