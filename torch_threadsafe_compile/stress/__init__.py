"""Every known race, on your torch: `pytest --pyargs torch_threadsafe_compile.stress`."""
