"""Ranks of one thread each, against one rank and against PyTorch's DistributedDataParallel."""
