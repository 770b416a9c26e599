"""Turning a plan's operations into calls of the CPU's kernels, shared among threads."""
