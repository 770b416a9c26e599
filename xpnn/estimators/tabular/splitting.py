"""From a table's rows to what the members learn from, and which rows each holds out."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from xpnn.estimators.tabular import cores
from xpnn.estimators.tabular.cuts import find_cuts
from xpnn.estimators.tabular.ensemble import Inputs
from xpnn.estimators.tabular.features import Features
from xpnn.estimators.tabular.folds import deal
from xpnn.estimators.tabular.objectives import Objective
from xpnn.estimators.tabular.recipes import Effort, fold_count
from xpnn.estimators.tabular.rows import Rows
from xpnn.estimators.tabular.statistics import Statistics
from xpnn.estimators.tabular.stopping import Slack
from xpnn.estimators.tabular.training import Job, TrainingSet
from xpnn.layers.base import BaseLayer
from xpnn.network import Network

_FOLDS_OF_STATISTICS = 20
_NO_FOLD = -1


class Task(NamedTuple):
    """What the members are to predict."""

    targets: np.ndarray
    objective: Objective
    start: np.ndarray
    signals: np.ndarray
    """Columns of mean 0 and variance 1, whose means in each category become features."""
    slack: Slack
    evidence: int
    """How many rows it is worth, which is fewer where nearly all have one class."""
    is_needed: np.ndarray | None = None
    """Whether each row is too precious to hold out."""


class Split(NamedTuple):
    """The training set, with each row's fold."""

    data: TrainingSet
    folds: np.ndarray
    groups: np.ndarray | None
    random: np.random.Generator
    device: str


def _folds(rows: Rows, task: Task, count: int, random: np.random.Generator) -> np.ndarray:
    folds = deal(rows.y, rows.groups, count, random)
    if not folds.any():
        one = "1 sample" if rows.groups is None else "rows of 1 group"
        raise ValueError(f"X has only {one}, so none can be held out; pass more, or X_val")
    if task.is_needed is None:
        return folds
    groups = np.arange(len(folds)) if rows.groups is None else rows.groups
    kept = np.isin(groups, groups[task.is_needed])
    return np.where(kept, _NO_FOLD, folds) if kept.mean() <= 0.5 else folds


def prepare(
    rows: Rows,
    held: Rows | None,
    sizes: Sequence[int],
    task: Task,
    effort: Effort,
    random: np.random.Generator,
    device: str,
) -> tuple[BaseLayer, Split]:
    """The layer that makes features of cells, and the split. `held` are from `X_val`."""
    weights = rows.weights / (unit := rows.weights.mean())
    front: BaseLayer = (features := Features.fit(rows.x, sizes))
    x = cores.predict(Network([features], device=device), rows.x)
    parts = deal(rows.y, rows.groups, _FOLDS_OF_STATISTICS, random)
    statistics, means = Statistics.fit(rows.x, sizes, task.signals, weights, parts)
    if statistics is not None:
        front, x = Inputs(features, statistics), np.hstack([x, means])
    if held is None:
        folds = _folds(rows, task, max(fold_count(task.evidence), effort.rounds), random)
    else:
        folds = np.repeat([_NO_FOLD, 0], [len(x), len(held.x)])
        x = np.vstack([x, cores.predict(Network([front], device=device), held.x)])
        weights = np.append(weights, held.weights / unit)
    layout, aim = features.layout.widened(means.shape[1]), (task.objective, task.start)
    data = TrainingSet(x, layout, task.targets, weights, *aim, effort.plan, task.slack)
    return front, Split(data, folds, rows.groups if held is None else None, random, device)


def jobs_for(split: Split, task: Task, effort: Effort) -> list[Job]:
    """The members of a round hold out the same fold, so that their recipes can be compared."""
    data, folds = split.data, split.folds
    rounds = [folds == fold for fold in np.resize(np.unique(folds[folds >= 0]), effort.rounds)]
    finder = partial(find_cuts, data.features, data.layout, task.signals, data.weights)
    cuts = cores.on_cores(finder, [np.flatnonzero(~is_held) for is_held in rounds], "cpu")
    return [
        Job(recipe, int(split.random.integers(2**62)), *pair)
        for recipe in effort.recipes
        for pair in zip(rounds, cuts, strict=True)
    ]
