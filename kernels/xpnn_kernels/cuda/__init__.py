"""Kernels for NVIDIA GPUs, in Python.

A *routine* is what one block of threads does to one window of a matrix. `products`, `copies`,
`tokens` and `windows` hold those written by hand, and `formulas` writes one for any traced formula.
`kernel` strings routines together into the source of a kernel, and `library` has `compiler`, the
only module that imports numba-cuda, turn that into machine code.
"""
