"""The plain operations that join the others."""

from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from xpnn_kernels.formulas import Formula, Values, as_tuple


def copy(x: Values) -> Values:
    return x


def add(x: Values, y: Values) -> Values:
    return x + y


def multiply(x: Values, y: Values) -> Values:
    return x * y


def nan_unless_finite(x: Values) -> Values:
    """Zero for a row of finite numbers."""
    return np.sum(x * 0, axis=-1, keepdims=True)


@cache
def chain(
    first: Formula, second: Formula, counts: tuple[int, int, int], link: int, keeps_link: bool
) -> Formula:
    """One formula that passes the first's first result to the second, as its input `link`.

    It takes the first's inputs, the second's others, then each one's per-row values; `counts` has
    the first three lengths. It returns the second's results, then the first's.
    """

    def chained(*values: Values) -> tuple[Values, ...]:
        inputs, others, per_row, rest = (
            values[start:stop] for start, stop in pairwise([0, *accumulate(counts), None])
        )
        before = as_tuple(first(*inputs, *per_row))
        after = as_tuple(second(*others[:link], before[0], *others[link:], *rest))
        return after + before[0 if keeps_link else 1 :]

    chained.__name__ = f"{first.__name__}_{second.__name__}"
    return chained


@cache
def selection(formula: Formula, places: tuple[int, ...]) -> Formula:
    """One that gives only the results at those places."""

    def selected(*values: Values) -> tuple[Values, ...]:
        results = as_tuple(formula(*values))
        return tuple(results[place] for place in places)

    selected.__name__ = formula.__name__
    return selected
