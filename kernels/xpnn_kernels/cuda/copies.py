"""Routines that move rows and elements about."""

import math
from typing import Any

from numpy import int64

from xpnn_kernels.cuda.blocks import Matrix, Window, divided, load, own_cols, own_rows, store
from xpnn_kernels.cuda.compiler import routine


@routine
def gather(
    window: Window, shared: Any, real: Any, source: Matrix, indices: Matrix, out: Matrix
) -> None:
    """out[i] = source[indices[i]]"""
    for row in own_rows(window):
        index = load(indices, row, 0)
        for col in own_cols(window):
            store(out, row, col, real(load(source, index, col)))


@routine
def gather_halves(
    window: Window, shared: Any, real: Any, source: Matrix, indices: Matrix, out: Matrix
) -> None:
    """As `gather`, from the bits of float16 numbers."""
    for row in own_rows(window):
        index = load(indices, row, 0)
        for col in own_cols(window):
            bits = int64(load(source, index, col))
            exponent, fraction = bits >> 10 & 31, bits & 1023
            value = real((fraction + 1024) << exponent if exponent else 2 * fraction) * real(
                0.5**25
            )
            if exponent == 31:
                value = real(math.nan if fraction else math.inf)
            store(out, row, col, -value if bits >> 15 else value)


@routine
def copy(
    window: Window,
    shared: Any,
    real: Any,
    sizes: tuple[int, ...],
    source: Matrix,
    source_strides: tuple[int, ...],
    out: Matrix,
    out_strides: tuple[int, ...],
) -> None:
    """A column stands for a place along further axes, which are listed from the innermost."""
    for col in own_cols(window):
        rest, source_col, out_col = col, 0, 0
        for axis in range(len(sizes)):
            rest, index = divided(rest, sizes[axis])
            source_col += index * source_strides[axis]
            out_col += index * out_strides[axis]
        for row in own_rows(window):
            store(out, row, out_col, load(source, row, source_col))
