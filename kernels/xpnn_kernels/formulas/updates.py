"""Optimizer rules, as PyTorch defines them.

Each takes the gradient, the parameter, its state and the step's coefficients, and returns the new
parameter and state. What is the same for every element is worked out once, by the caller.
"""

from functools import cache

import numpy as np

from xpnn_kernels.formulas import Formula, Values, as_tuple


def sgd(gradient: Values, value: Values, lr: Values) -> Values:
    return value - lr * gradient


def momentum(
    gradient: Values, value: Values, velocity: Values, lr: Values, keep: Values
) -> tuple[Values, Values]:
    velocity = keep * velocity + gradient
    return value - lr * velocity, velocity


def nesterov(
    gradient: Values, value: Values, velocity: Values, lr: Values, keep: Values
) -> tuple[Values, Values]:
    velocity = keep * velocity + gradient
    return value - lr * (gradient + keep * velocity), velocity


def _toward(average: Values, sample: Values, share: Values) -> Values:
    return average + share * (sample - average)


def rmsprop(
    gradient: Values, value: Values, square: Values, lr: Values, share: Values, eps: Values
) -> tuple[Values, Values]:
    square = _toward(square, gradient * gradient, share)
    return value - lr * gradient / (np.sqrt(square) + eps), square


def adam(
    gradient: Values,
    value: Values,
    mean: Values,
    square: Values,
    lr: Values,
    mean_share: Values,
    square_share: Values,
    eps: Values,
    shrink: Values,
) -> tuple[Values, Values, Values]:
    """The bias corrections are folded into `lr` and `eps`; `shrink` is AdamW's decay."""
    mean = _toward(mean, gradient, mean_share)
    square = _toward(square, gradient * gradient, square_share)
    return shrink * value - lr * mean / (np.sqrt(square) + eps), mean, square


@cache
def with_l2(rule: Formula) -> Formula:
    """The rule with one more coefficient, l2, which adds l2 times the parameter to its gradient."""

    def penalised(gradient: Values, value: Values, *rest: Values) -> Values:
        return rule(gradient + rest[-1] * value, value, *rest[:-1])

    return penalised


@cache
def only_if_used(rule: Formula) -> Formula:
    """The rule with one more coefficient. Where that is zero, nothing moves and nothing decays."""

    def conditional(gradient: Values, *rest: Values) -> tuple[Values, ...]:
        results = as_tuple(rule(gradient, *rest[:-1]))
        return tuple(np.where(rest[-1] > 0, *pair) for pair in zip(results, rest, strict=False))

    return conditional


def is_any_nonzero(gradient: Values) -> Values:
    """Above zero for such a row."""
    return np.sum(np.where(gradient == 0, gradient, 1), axis=-1, keepdims=True)


def unless_faulty(faults: Values, is_valid: Values) -> Values:
    return np.where(faults == 0, is_valid, 0)


def sum_of_squares(gradient: Values) -> Values:
    return np.sum(gradient * gradient, axis=-1, keepdims=True)


def clip_factor(partial_sums: Values, limit: Values) -> Values:
    norm = np.sqrt(np.sum(partial_sums, axis=-1, keepdims=True))
    return np.minimum(limit / (norm + 1e-6), 1)
