"""Routines that move rows and elements about."""

from typing import Any

from numpy import int64

from xpnn_kernels.cuda.blocks import (
    Matrix,
    Window,
    add,
    divided,
    group,
    groups,
    load,
    own_cols,
    own_rows,
    store,
)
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


@routine
def _row_number(real: Any, tokens: Matrix, index: int, count: int) -> Any:
    """Whatever the token is, even NaN, this is a row of the table."""
    token = load(tokens, index, 0)
    return min(int64(min(token, real(count))), count - 1) if token > real(0) else 0


@routine
def look_up(
    window: Window, shared: Any, real: Any, table: Matrix, count: int, tokens: Matrix, out: Matrix
) -> None:
    """out[i] = table[tokens[i]], for a table of `count` rows."""
    for row in own_rows(window):
        number = _row_number(real, tokens, row, count)
        for col in own_cols(window):
            store(out, row, col, load(table, number, col))


@routine
def scatter_add(
    window: Window,
    shared: Any,
    real: Any,
    rows: Matrix,
    length: int,
    tokens: Matrix,
    count: int,
    excesses: Matrix,
    out: Matrix,
) -> None:
    """out[t] is the sum of those of the `length` rows whose token is t.

    Each element has one thread, which reads all the tokens. Atomic additions would be quicker,
    but would give other bits on each run. `excesses` is scratch memory of the shape of `out`.
    """
    top, bottom = window[0], window[1]
    for row in own_rows(window):
        for col in own_cols(window):
            store(out, row, col, real(0))
            store(excesses, row, col, real(0))
    for index in range(length):
        row = _row_number(real, tokens, index, count)
        if top <= row < bottom and (row - top) & (groups(window) - 1) == group(window):
            for col in own_cols(window):
                total, excess = load(out, row, col), load(excesses, row, col)
                total, excess = add(real, total, excess, load(rows, index, col))
                store(out, row, col, total)
                store(excesses, row, col, excess)
