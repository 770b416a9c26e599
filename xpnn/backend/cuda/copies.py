"""Stages that move rows and elements about."""

import math

import numpy as np

from xpnn.backend.cuda.stages import Access, Reach, Stage, Tuning, any_cut, matrix, pointer
from xpnn.backend.operations import Gather
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Fixed, Late, Pointer


def gather(op: Gather, tuning: Tuning) -> Stage:
    source, out = op.source, op.out
    is_half = source.dtype == np.float16
    is_raw = is_half or source.dtype == bool
    stored = np.dtype(f"u{source.dtype.itemsize}") if is_raw else source.dtype
    data = Pointer(stored, source), Late((source, 0)), Late((source, 1))
    accesses = [Access(op.indices, Reach.ROWS), Access(out, Reach.WINDOW, writes=True)]
    arguments = data, matrix(op.indices), matrix(out)
    routine = "copies.gather_halves" if is_half else "copies.gather"
    return Stage(accesses, routine, out.shape, arguments, any_cut(out.shape, tuning))


def copy(source: Tensor, out: Tensor, tuning: Tuning) -> Stage:
    """The first axis gives the rows. The others are merged where both tensors allow it."""
    axes = [(1, 0, 0)]  # a size and two strides, from the innermost
    for size, *strides in [*zip(out.shape, source.strides, out.strides, strict=True)][:0:-1]:
        inner, *inner_strides = axes[-1]
        if inner == 1:
            axes[-1] = (size, strides[0], strides[1])
        elif size == 1 or strides == [inner * stride for stride in inner_strides]:
            axes[-1] = (inner * size, inner_strides[0], inner_strides[1])
        else:
            axes.append((size, strides[0], strides[1]))
    sizes, source_strides, out_strides = zip(*axes, strict=True)
    arguments = (
        sizes,
        *((pointer(source), source.strides[0], Fixed(1)), source_strides),
        *((pointer(out), out.strides[0], Fixed(1)), out_strides),
    )
    accesses = [Access(source, Reach.ROWS), Access(out, Reach.ROWS, writes=True)]
    shape = out.shape[0], math.prod(sizes)
    return Stage(accesses, "copies.copy", shape, arguments, any_cut(shape, tuning))
