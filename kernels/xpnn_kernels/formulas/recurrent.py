"""One step of an LSTM and of a GRU, as PyTorch defines them.

A step whose `mask` is 0 gives zeros and leaves the state alone. Its gates are stored as shut, so
they get no gradient. Going forward, the results are: what the way back needs, the output, and last
the new state, which overwrites the old.
"""

import numpy as np

from xpnn_kernels.formulas import Values
from xpnn_kernels.formulas.activations import sigmoid, sigmoid_backward, tanh_backward


def lstm(
    write: Values,
    keep: Values,
    news: Values,
    show: Values,
    hidden: Values,
    cell: Values,
    mask: Values,
) -> tuple[Values, ...]:
    """From the inputs of its four gates."""
    counts = mask > 0
    write, show = (np.where(counts, sigmoid(gate), 0) for gate in (write, show))
    keep, news = np.where(counts, sigmoid(keep), 1), np.tanh(news)
    new_cell = keep * cell + write * news
    output = show * np.tanh(new_cell)
    return hidden, cell, write, keep, news, show, output, np.where(counts, output, hidden), new_cell


def lstm_backward(
    error: Values,
    write: Values,
    keep: Values,
    news: Values,
    show: Values,
    last_cell: Values,
    hidden_error: Values,
    cell_error: Values,
    mask: Values,
) -> tuple[Values, ...]:
    """The gradients of the gates' inputs, of a hidden state that skips the step, and the cell's."""
    error, shown = error + hidden_error, np.tanh(keep * last_cell + write * news)
    cell_error = cell_error + tanh_backward(error * show, shown)
    return (
        sigmoid_backward(cell_error * news, write),
        sigmoid_backward(cell_error * last_cell, keep),
        tanh_backward(cell_error * write, news),
        sigmoid_backward(error * shown, show),
        np.where(mask > 0, 0, hidden_error),
        cell_error * keep,
    )


def gru(
    reset: Values,
    keep: Values,
    news: Values,
    fed_reset: Values,
    fed_keep: Values,
    fed_news: Values,
    hidden: Values,
    mask: Values,
) -> tuple[Values, ...]:
    """From the input's three shares of the gates, and the hidden state's three."""
    counts = mask > 0
    reset, keep = sigmoid(reset + fed_reset), np.where(counts, sigmoid(keep + fed_keep), 1)
    news = np.tanh(news + reset * fed_news)
    new = np.where(counts, news + keep * (hidden - news), hidden)
    return hidden, fed_news, reset, keep, news, np.where(counts, new, 0), new


def gru_backward(
    error: Values,
    reset: Values,
    keep: Values,
    news: Values,
    fed_news: Values,
    last_hidden: Values,
    hidden_error: Values,
    mask: Values,
) -> tuple[Values, ...]:
    """The gradients of the six shares, and of the hidden state as it is kept."""
    error = np.where(mask > 0, error, 0) + hidden_error
    by_news = tanh_backward(error * (1 - keep), news)
    by_keep = sigmoid_backward(error * (last_hidden - news), keep)
    by_reset = sigmoid_backward(by_news * fed_news, reset)
    return by_reset, by_keep, by_news, by_reset, by_keep, by_news * reset, error * keep
