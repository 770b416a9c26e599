"""Running recorded steps on NVIDIA GPUs. CuPy is imported only once a GPU is asked for."""
