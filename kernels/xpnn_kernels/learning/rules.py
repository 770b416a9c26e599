"""Learning rules. Each changes its first argument, the weights, in place.

Step t learns from `samples[order[t]]` at `rates[t]`. Those two lists stay on the host, and no rule
branches on a result, so a GPU is never waited for.
"""

import numpy as np

from xpnn_kernels.learning.vocabulary import (
    Array,
    add_scaled,
    add_squared_gaps,
    argmin,
    assign,
    dot,
    each,
    look_ahead,
    move_toward,
)


def perceptron(
    weights: Array,
    bias: Array,
    mistakes: Array,
    samples: Array,
    labels: Array,
    own_labels: Array,
    order: Array,
    rate: float,
    bias_rate: float,
) -> None:
    """Δw = rate · target · x after a mistake. A unit's target is 1 for its own label, else -1."""
    for step in range(len(order)):
        look_ahead(samples, order, step)
        x, label = samples[order[step]], labels[order[step]]
        for unit in each(weights):
            target = 2.0 * (own_labels[unit] == label) - 1.0
            wrong = target * (dot(weights[unit], x) + bias[unit]) <= 0
            add_scaled(weights[unit], rate * target * wrong, x)
            bias[unit] += bias_rate * target * wrong
            mistakes[unit] += wrong


def hebb(weights: Array, y: Array, rest: Array, samples: Array, order: Array, rates: Array) -> None:
    """Δw = rate · y · x, where y = w · x."""
    for step in range(len(order)):
        look_ahead(samples, order, step)
        x = samples[order[step]]
        for unit in each(weights):
            add_scaled(weights[unit], rates[step] * dot(weights[unit], x), x)


def oja(weights: Array, y: Array, rest: Array, samples: Array, order: Array, rates: Array) -> None:
    """Δw = rate · y · rest, where rest is x less y · w of every unit."""
    for step in range(len(order)):
        look_ahead(samples, order, step)
        x = samples[order[step]]
        assign(rest, 1.0, x)
        for unit in range(len(weights)):
            y[unit] = dot(weights[unit], x)
            add_scaled(rest, -y[unit], weights[unit])
        for unit in each(weights):
            add_scaled(weights[unit], rates[step] * y[unit], rest)


def sanger(
    weights: Array, y: Array, rest: Array, samples: Array, order: Array, rates: Array
) -> None:
    """Δw = rate · y · rest, where rest is x less y · w of this unit and those before it."""
    for step in range(len(order)):
        look_ahead(samples, order, step)
        x = samples[order[step]]
        assign(rest, 1.0, x)
        for unit in each(weights):
            y[unit] = dot(weights[unit], x)
        for unit in range(len(weights)):
            add_scaled(rest, -y[unit], weights[unit])
            add_scaled(weights[unit], rates[step] * y[unit], rest)


def kohonen(
    weights: Array,
    distances: Array,
    pulls: Array,
    pull_grid: Array,
    rows: Array,
    cols: Array,
    down: Array,
    across: Array,
    samples: Array,
    order: Array,
    rates: Array,
    sigmas: Array,
) -> None:
    """Δw = rate · exp(-d² / 2 sigma²) · (x - w), where d is the way to the winner on the grid.

    `weights` has a row a feature, so vectors are full however few the features; it, `distances`
    and `pulls` may be padded past the last unit. `pull_grid` is a view of `pulls` in the map's
    shape. It is the product of a bell `down` the numbers of the `rows` and one `across` those of
    the `cols`, which saves an exponential a unit.
    """
    distances[:] = 0
    for feature in each(weights):
        add_squared_gaps(distances, weights[feature], samples[order[0]][feature])
    for step in range(len(order)):
        look_ahead(samples, order, step)
        x, coming = samples[order[step]], samples[order[min(step + 1, len(order) - 1)]]
        winner, sharpness = argmin(distances[: pull_grid.size]), -0.5 / sigmas[step] ** 2
        row, col = winner // len(across), winner % len(across)
        for place in each(down):
            down[place] = rates[step] * np.exp(sharpness * (rows[place] - row) ** 2)
        for place in each(across):
            across[place] = np.exp(sharpness * (cols[place] - col) ** 2)
        for place in each(down):
            assign(pull_grid[place], down[place], across)
        distances[:] = 0
        for feature in each(weights):
            move_toward(weights[feature], pulls, x[feature])
            # The next sample is measured now, while the weights are in cache.
            add_squared_gaps(distances, weights[feature], coming[feature])


def descend(
    weights: Array, gradient: Array, losses: Array, gram: Array, moment: Array, rate: float
) -> None:
    """Δw = -rate · 2 (gram @ w - moment): gradient descent on the mean squared error.

    With gram = XᵀX / n and moment = Xᵀy / n, a step costs the same however many rows X has.
    `losses` takes the error before each step, less the mean of y².
    """
    for step in range(len(losses)):
        for unit in each(weights):
            gradient[unit] = 2 * (dot(gram[unit], weights) - moment[unit])
        losses[step] = dot(weights, gradient) / 2 - dot(weights, moment)
        add_scaled(weights, -rate, gradient)


def shuffle(order: Array, draws: Array) -> None:
    """Fisher and Yates's, from draws in [0, 1). NumPy's takes as long as a perceptron's epoch."""
    for last in range(len(order) - 1, 0, -1):
        other = int(draws[last] * (last + 1))
        order[last], order[other] = order[other], order[last]
