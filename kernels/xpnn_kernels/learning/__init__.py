"""The classical learning rules, each written once: NumPy and CuPy run them, Numba compiles them."""
