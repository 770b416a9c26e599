"""The CPU's kernels.

A kernel is a C function `kernel(record, step)`. `records` lays out the arguments, `library` hands
out the functions' addresses, and `program` replays a list of calls on several threads. Those three
do not import Numba: only a kernel that is missing from the disk cache needs it.
"""
