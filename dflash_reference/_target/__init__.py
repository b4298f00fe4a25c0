"""The frozen target: its config, weights, placement, kernels and hidden states."""
