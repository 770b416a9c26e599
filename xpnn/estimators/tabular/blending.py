"""How much each recipe counts, by the held-out predictions of its members."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from xpnn.estimators.tabular.training import Trained, TrainingSet

_MOST_VALUES = 1 << 17


class Blend(NamedTuple):
    shares: np.ndarray
    """For each member."""
    sharpness: float
    rows: np.ndarray
    """Those that were held out."""
    predictions: np.ndarray
    """For those rows, from the members that held them out, and with no sharpening."""


def blend(
    trained: list[Trained],
    data: TrainingSet,
    link: Callable[[np.ndarray], np.ndarray],
    loss: Callable[[np.ndarray, np.ndarray, float], np.ndarray],
) -> Blend:
    """`link` gives what is averaged, and `loss(y, mean, sharpness)` gives a value for each row."""
    recipes = list(dict.fromkeys(each.recipe for each in trained))
    kinds = np.array([recipes.index(each.recipe) for each in trained])
    rows = np.unique(np.concatenate([each.held_out for each in trained]))
    sums = np.zeros((len(recipes), len(data.start), len(rows)))
    counts = np.zeros((len(recipes), 1, len(rows)))
    for kind, each in zip(kinds, trained, strict=True):
        places = np.searchsorted(rows, each.held_out)
        sums[kind][:, places] += link(each.outputs.astype(float)).T
        counts[kind][:, places] += 1

    def mean(logits: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        shares = softmax(logits)[:, None, None]
        return ((shares * sums).sum(axis=0) / (shares * counts).sum(axis=0)).T

    some = slice(None, None, 1 + sums[0].size // _MOST_VALUES)
    y, weights = data.targets[rows[some]], data.weights[rows[some]]

    def losses(values: np.ndarray) -> np.ndarray:
        means = mean(values[1:], sums[..., some], counts[..., some])
        return loss(y, means, np.exp(values[0])) * weights + 1e-9

    # Where a few rows make most of the loss, as with a rare class, only they are evidence.
    usual = losses(first := np.zeros(1 + len(recipes)))
    doubt = (usual**2).sum() / usual.sum() ** 2

    def cost(values: np.ndarray) -> float:
        prior = (0.03 + 15 * doubt) * values[0] ** 2 + (0.002 + doubt) * (values[1:] ** 2).sum()
        return np.log(losses(values).mean()) + prior

    values = minimize(cost, first, bounds=[(-3, 3)] * len(first), options={"ftol": 1e-5}).x
    shares = softmax(values[1:])[kinds]
    shares = (shares / shares.sum()).astype(np.float32)
    return Blend(shares, float(np.exp(values[0])), rows, mean(values[1:], sums, counts))
