"""What shows that the patches work. `enable()` imports none of it."""
