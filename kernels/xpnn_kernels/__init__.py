"""xpnn's arithmetic: formulas, and the compiled kernels that run them. Knows nothing of layers."""
