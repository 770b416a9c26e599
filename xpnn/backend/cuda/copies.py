"""Stages that move rows and elements about."""

import math

import numpy as np

from xpnn.backend.cuda.stages import (
    BLOCKS_TO_FILL,
    Access,
    Cut,
    Reach,
    Stage,
    Tuning,
    any_cut,
    matrix,
    pointer,
)
from xpnn.backend.operations import Gather, Lookup, ScatterAdd, Source
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Fixed, Late, Pointer


def can_gather(source: Source) -> bool:
    return not source.is_sparse and source.dtype != np.float16


def gather(op: Gather, tuning: Tuning) -> Stage:
    source, out = op.source, op.out
    stored = np.dtype(np.uint8) if source.dtype == bool else source.dtype
    data = Pointer(stored, source), Late((source, 0)), Late((source, 1))
    accesses = [Access(op.indices, Reach.ROWS), Access(out, Reach.WINDOW, writes=True)]
    arguments = data, matrix(op.indices), matrix(out)
    return Stage(accesses, "copies.gather", out.shape, arguments, any_cut(out.shape, tuning))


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


def look_up(op: Lookup, tuning: Tuning) -> Stage:
    accesses = [
        Access(op.table, Reach.ALL),
        Access(op.tokens, Reach.ROWS),
        Access(op.out, Reach.WINDOW, writes=True),
    ]
    arguments = matrix(op.table), op.table.shape[0], matrix(op.tokens), matrix(op.out)
    return Stage(accesses, "copies.look_up", op.out.shape, arguments, any_cut(op.out.shape, tuning))


def scatter_add(op: ScatterAdd) -> Stage:
    """Every block reads every token, so there are only as many as run at once."""
    count, width = op.out.shape
    written = Tensor.temporary(op.out.shape, op.out.dtype), op.out
    accesses = [
        Access(op.rows, Reach.ALL),
        Access(op.tokens, Reach.ALL),
        *(Access(tensor, Reach.WINDOW, writes=True) for tensor in written),
    ]
    arguments = matrix(op.rows), op.rows.shape[0], matrix(op.tokens), count, *map(matrix, written)
    tile = -(-count // BLOCKS_TO_FILL), width
    return Stage(accesses, "copies.scatter_add", (count, width), arguments, {Cut.ROWS: tile})
