"""Dealing rows into folds."""

import numpy as np


def deal(
    strata: np.ndarray, groups: np.ndarray | None, count: int, random: np.random.Generator
) -> np.ndarray:
    """Each row's fold, below `count`. A group stays whole, and the folds are alike in `strata`.

    `groups` are numbered from zero. With few of them, the last folds are empty.
    """
    groups = np.arange(len(strata)) if groups is None else groups
    sizes = np.bincount(groups)
    levels = np.bincount(groups, strata) / sizes
    order = np.lexsort((random.random(len(sizes)), levels, -np.frexp(sizes)[1]))
    # Each hand of neighbours goes round the folds in an order of its own.
    hands = np.arange(len(sizes)) // count
    order = order[np.lexsort((random.random(len(sizes)), hands))]
    folds = np.empty(len(sizes), int)
    folds[order] = np.arange(len(sizes)) % count
    return folds[groups]
