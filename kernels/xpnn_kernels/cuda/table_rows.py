"""Routines that work on only those rows of a table that a batch uses."""

from typing import Any

from numpy import int64

from xpnn_kernels.cuda.blocks import Matrix, Window, load, own_cols, own_rows, store
from xpnn_kernels.cuda.compiler import routine
from xpnn_kernels.cuda.tokens import first_not_under, row_number


@routine
def distinct(
    window: Window,
    shared: Any,
    real: Any,
    count: int,
    length: int,
    tokens: Matrix,
    keys: Matrix,
    places: Matrix,
    numbers: Matrix,
) -> None:
    """The least of a token's sorted keys tells where it first comes."""
    for row in own_rows(window):
        for col in own_cols(window):
            number = row_number(real, tokens, row, count)
            base = number * length
            first = load(keys, first_not_under(keys, 0, length, base), 0) - base
            store(places, row, col, real(first))
            store(numbers, row, col, real(number) if first == row else real(-1))


@routine
def store_rows(
    window: Window, shared: Any, real: Any, rows: Matrix, numbers: Matrix, table: Matrix
) -> None:
    """table[numbers[i]] = rows[i], unless that number is negative."""
    for row in own_rows(window):
        number: Any = int64(load(numbers, row, 0))
        if number >= 0:
            for col in own_cols(window):
                store(table, number, col, load(rows, row, col))
