"""Attention's weights."""

import math

import numpy as np

from xpnn_kernels.formulas import Values


def _seen(scores: Values, step: Values, last_seen: Values, scale: Values) -> Values:
    """`step` is the row 0, 1, 2, ...; those after `last_seen` get no weight."""
    return np.where(step <= last_seen, scores * scale, -math.inf)


def attend(*values: Values) -> tuple[Values, Values, Values]:
    """The softmax of the scores that are seen, and two numbers a row for `attend_again`."""
    logits = _seen(*values)
    largest = np.max(logits, axis=-1, keepdims=True)
    powers = np.exp(logits - largest)
    inverse_sum = 1 / np.sum(powers, axis=-1, keepdims=True)
    return powers * inverse_sum, largest, inverse_sum


def attend_further(*values: Values) -> tuple[Values, ...]:
    """Goes on from `attend`'s two numbers, with more keys.

    Returns the new two, these keys' weights, and the share that is left to the earlier ones.
    """
    *of_scores, earlier_largest, earlier_inverse = values
    logits = _seen(*of_scores)
    largest = np.maximum(np.max(logits, axis=-1, keepdims=True), earlier_largest)
    powers, earlier = np.exp(logits - largest), np.exp(earlier_largest - largest) / earlier_inverse
    inverse_sum = 1 / (earlier + np.sum(powers, axis=-1, keepdims=True))
    return largest, inverse_sum, powers * inverse_sum, earlier * inverse_sum


def add_to_share(term: Values, total: Values, share: Values) -> Values:
    return term + share * total


def attend_again(*values: Values) -> Values:
    *of_scores, largest, inverse_sum = values
    return np.exp(_seen(*of_scores) - largest) * inverse_sum


def mask_keys(scores: Values, counts: Values) -> Values:
    """A key that does not count is far below the rest, but finite: a query may see no other."""
    return np.where(counts > 0, scores, -1e30)


def row_dot(x: Values, y: Values) -> Values:
    return np.sum(x * y, axis=-1, keepdims=True)


def attend_backward(error: Values, weights: Values, mean_error: Values, scale: Values) -> Values:
    """`mean_error` is the row's `error`, averaged by its weights."""
    return scale * weights * (error - mean_error)
