"""How much a model's answer depends on each column."""

from collections.abc import Callable

import numpy as np

_ROWS_IN_ALL = 9216
_FEWEST_ROWS, _MOST_ROWS = 8, 768
_LEADERS = 48
_CELLS_AT_ONCE = 1 << 22


def importances(
    answer: Callable[[np.ndarray], np.ndarray],
    cells: np.ndarray,
    places: np.ndarray,
    width: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Shares of the mean squared change in the answer when a column takes another row's value.

    `places` gives the table's column for each of the cells', of which a date has several.
    """

    def changes(columns: np.ndarray) -> np.ndarray:
        count = min(max(_ROWS_IN_ALL // (len(columns) + 1), _FEWEST_ROWS), _MOST_ROWS)
        own, other = cells[random.integers(len(cells), size=(2, min(count, 8 * len(cells))))]
        changed = np.append(-1, columns)  # the first copy of the rows has no column changed
        step, answers = max(_CELLS_AT_ONCE // own.size, 1), []
        for start in range(0, len(changed), step):
            is_changed = changed[start : start + step, None, None] == places
            copies = np.asarray(np.where(is_changed, other, own))
            answers.append(answer(copies.reshape(-1, len(places))))
        found = np.concatenate(answers).reshape(len(changed), -1).astype(float)
        return ((found[1:] - found[0]) ** 2).mean(axis=1)

    used, sizes = np.unique(places[cells.min(axis=0) < cells.max(axis=0)]), np.zeros(width)
    sizes[used] = changes(used)
    if len(used) > 2 * _LEADERS:  # each had few rows, so measure again those that matter
        leaders = np.argsort(-sizes)[:_LEADERS]
        sizes[leaders] = changes(leaders)
    return sizes / (sizes.sum() or 1)
