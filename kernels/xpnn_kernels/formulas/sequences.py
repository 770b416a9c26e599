"""Attention's weights, and the LSTM's cell."""

import math

import numpy as np

from xpnn_kernels.formulas import Values
from xpnn_kernels.formulas.activations import (
    sigmoid,
    sigmoid_backward,
    softmax,
    softmax_backward,
    tanh_backward,
)


def attend(scores: Values, step: Values, last_seen: Values, scale: Values) -> Values:
    """`step` is the row 0, 1, 2, ...; those after `last_seen` get no weight."""
    return softmax(np.where(step <= last_seen, scores * scale, -math.inf))


def attend_backward(error: Values, attention: Values, scale: Values) -> Values:
    return scale * softmax_backward(error, attention)


def lstm(*values: Values) -> tuple[Values, ...]:
    """From the input's four shares of the gates, the last output's four, and the last cell.

    Returns the output, the cell and the four gates.
    """
    *shares, cell = values
    write, keep, news, show = (shares[gate] + shares[4 + gate] for gate in range(4))
    write, keep, news, show = sigmoid(write), sigmoid(keep), np.tanh(news), sigmoid(show)
    cell = keep * cell + write * news
    return show * np.tanh(cell), cell, write, keep, news, show


def lstm_backward(
    error: Values,
    carried: Values,
    cell_error: Values,
    write: Values,
    keep: Values,
    news: Values,
    show: Values,
    last_cell: Values,
    cell: Values,
) -> tuple[Values, ...]:
    """The gradients of the four gates' inputs, and of the last cell."""
    error, shown = error + carried, np.tanh(cell)
    cell_error = cell_error + tanh_backward(error * show, shown)
    return (
        sigmoid_backward(cell_error * news, write),
        sigmoid_backward(cell_error * last_cell, keep),
        tanh_backward(cell_error * write, news),
        sigmoid_backward(error * shown, show),
        cell_error * keep,
    )
