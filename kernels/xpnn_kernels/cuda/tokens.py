"""An embedding, and its gradient.

Atomic additions would give the gradient other bits on each run. So the tokens are sorted, which
brings together those that add to one row of the table, in a fixed order. What is sorted is a *key*:
the token's row times the number of tokens, plus its own position. No two keys are equal.
"""

from typing import Any

from numpy import int64

from xpnn_kernels.cuda.blocks import (
    Matrix,
    Window,
    add,
    along_row,
    divided,
    down_column,
    group,
    groups,
    lane,
    load,
    own_cols,
    own_rows,
    store,
)
from xpnn_kernels.cuda.compiler import routine


@routine
def row_number(real: Any, tokens: Matrix, index: int, count: int) -> Any:
    """Whatever the token is, even NaN, this is a row of the table."""
    token = load(tokens, index, 0)
    return min(int64(min(token, real(count))), count - 1) if token > real(0) else 0


@routine
def look_up(
    window: Window, shared: Any, real: Any, table: Matrix, count: int, tokens: Matrix, out: Matrix
) -> None:
    """out[i] = table[tokens[i]], for a table of `count` rows."""
    for row in own_rows(window):
        number = row_number(real, tokens, row, count)
        for col in own_cols(window):
            store(out, row, col, load(table, number, col))


@routine
def make_keys(
    window: Window, shared: Any, real: Any, count: int, length: int, tokens: Matrix, keys: Matrix
) -> None:
    for row in own_rows(window):
        for col in own_cols(window):
            store(keys, row, col, int64(row_number(real, tokens, row, count) * length + row))


@routine
def first_not_under(keys: Matrix, start: int, end: int, key: int) -> int:
    while start < end:
        middle = (start + end) >> 1
        if load(keys, middle, 0) < key:
            start = middle + 1
        else:
            end = middle
    return start


@routine
def merge(
    window: Window,
    shared: Any,
    real: Any,
    length: int,
    run: int,
    longer: int,
    keys: Matrix,
    out: Matrix,
) -> None:
    """From sorted runs of `run` keys to sorted runs of `longer`.

    The window has a row for each key, whose lanes count the smaller keys in the runs that it joins.
    """
    for first in range(window[0], window[1], groups(window)):
        row = min(first + group(window), window[1] - 1)  # every thread must reach the barriers
        key, start = load(keys, row, 0), row - divided(row, longer)[1]
        end, own, smaller = min(start + longer, length), start + lane(window) * run, 0
        while own < end:
            smaller += first_not_under(keys, own, min(own + run, end), key) - own
            own += run << window[4]
        # Counted in two halves, each of which a float32 holds exactly.
        high = int64(along_row(window, shared, real(smaller >> 12), False))
        low = int64(along_row(window, shared, real(smaller & 4095), False))
        if lane(window) == 0 and row == first + group(window):
            store(out, start + (high << 12) + low, 0, key)


@routine
def _places(keys: Matrix, length: int, top: int, bottom: int) -> tuple[int, int]:
    """Where the keys of these rows of the table begin and end."""
    start = first_not_under(keys, 0, length, top * length)
    return start, first_not_under(keys, start, length, bottom * length)


@routine
def _sum(real: Any, rows: Matrix, col: int, keys: Matrix, base: int, places: range) -> Any:
    total = excess = real(0)
    for place in places:
        total, excess = add(real, total, excess, load(rows, load(keys, place, 0) - base, col))
    return total


@routine
def scatter_add(
    window: Window,
    shared: Any,
    real: Any,
    length: int,
    few: int,
    rows: Matrix,
    keys: Matrix,
    out: Matrix,
) -> None:
    """out[t] is the sum of those of the `length` rows whose token is t. The keys are sorted.

    A token that comes no more than `few` times is one group's work, and any other the block's.
    """
    top, bottom, left, right, lane_bits, _ = window
    for row in own_rows(window):
        start, end = _places(keys, length, row, row + 1)
        if end - start <= few:
            for col in own_cols(window):
                store(out, row, col, _sum(real, rows, col, keys, row * length, range(start, end)))

    # Looking at every `few`-th key cannot miss a token that has more.
    place, last = _places(keys, length, top, bottom)
    while place < last:
        row = load(keys, place, 0) // length
        start, end = _places(keys, length, row, row + 1)
        if end - start > few:
            for first in range(left, right, 1 << lane_bits):
                col = first + lane(window)
                own = range(start + group(window), end if col < right else 0, groups(window))
                total = down_column(window, shared, _sum(real, rows, col, keys, row * length, own))
                if col < right and group(window) == 0:
                    store(out, row, col, total)
        place = max(place + few, end)
