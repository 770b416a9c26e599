"""One network of an ensemble.

The tracer does not watch xpnn's own layers for edits, so one that is edited needs a new `Network`.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.estimators.tabular.cuts import NO_CUTS, Cuts
from xpnn.estimators.tabular.features import Layout
from xpnn.estimators.tabular.recipes import Recipe
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer

_MOST_STEPS = 64
_SPIKE_SIZE, _CUT_SIZE = 1.5, 2.0


def _interpolated(values: Array, positions: Array) -> Array:
    """`values` has a row for each knot, with the functions of one column after another."""
    rows, columns = positions.shape
    knot = np.minimum(np.floor(positions), len(values) - 2)
    table, row = values.reshape(len(values) * columns, -1), knot * columns + np.arange(columns)
    below, above = table[row], table[row + columns]
    return (below + (positions - knot)[..., None] * (above - below)).reshape(rows, -1)


class Curves(BaseLayer):
    """A few learned functions of each number, which are straight between its knots.

    Their values at the knots are sums of waves, for trends, and of steps, for thresholds. A
    discrete column adds a spike at each knot, for a value that is unlike its neighbours.
    """

    def __init__(self, layout: Layout, recipe: Recipe, random: np.random.Generator) -> None:
        knots = max(layout.knots)
        place, count = np.linspace(0, 1, knots)[:, None], min(_MOST_STEPS, knots - 1)
        waves = np.cos(np.pi * np.arange(1, recipe.waves + 1) * place)
        steps = np.clip(place * count - np.arange(count), 0, 1) * recipe.step_size
        basis = np.hstack([waves, steps - steps.mean(axis=0)])
        spikes = np.repeat(layout.is_discrete, recipe.curves) * _SPIKE_SIZE
        # Larger parameters with a higher rate learn the same, but decay faster.
        self.lr_scale = 3 * recipe.decay
        self.basis, self.spikes = ((a / recipe.decay).astype(np.float32) for a in (basis, spikes))
        self.stretch = np.array([(knots - 1) // (own - 1) for own in layout.knots], np.float32)
        learned = np.zeros((basis.shape[1] + knots, len(spikes)))
        size = recipe.wave_size * recipe.decay
        learned[: recipe.waves] = random.normal(0, size, (recipe.waves, len(spikes)))
        self.add_parameter("learned", learned)

    def values(self, multiply: Callable[[Array, Array], Array] = np.matmul) -> Array:
        """A row for each knot, and a column for each function."""
        shapes = self.basis.shape[1]
        return multiply(self.basis, self.learned[:shapes]) + self.spikes * self.learned[shapes:]

    def forward(self, x: Array) -> Array:
        return _interpolated(self.values(), x * self.stretch)


class Lines(BaseLayer):
    """Trained `Curves`, with their values worked out."""

    def __init__(self, values: np.ndarray, stretch: np.ndarray) -> None:
        self.stretch = stretch
        self.add_parameter("values", values)

    def forward(self, x: Array) -> Array:
        return _interpolated(self.values, x * self.stretch)


class Vectors(BaseLayer):
    """A learned vector for each token."""

    lr_scale = 3

    def __init__(self, count: int, width: int, random: np.random.Generator) -> None:
        self.add_parameter("learned", random.normal(0, 0.1, (count, width)))

    def forward(self, x: Array) -> Array:
        return self.learned[x].reshape(len(x), -1)


class Gains(BaseLayer):
    """A learned scale for each input, by which a useless one is turned off."""

    def __init__(self, size: int, recipe: Recipe) -> None:
        self.lr_scale, self.unit = 6 * recipe.decay, 1 / recipe.decay
        self.add_parameter("learned", np.full(size, recipe.gain / self.unit))

    def forward(self, x: Array) -> Array:
        return x * (self.learned * self.unit)


class Member(BaseLayer):
    """Embeddings, then dense layers. Before training it gives `start` for every row."""

    def __init__(
        self,
        layout: Layout,
        start: np.ndarray,
        recipe: Recipe,
        cuts: Cuts,
        widths: list[int],
        seed: int,
    ) -> None:
        random = np.random.default_rng(seed)
        self.ends = layout.tokens, layout.tokens + layout.positions
        size = layout.tokens * recipe.vector + layout.positions * recipe.curves + layout.plain
        self.cut, self.thresholds = cuts if recipe.has_cuts else NO_CUTS
        size += len(self.cut)
        self.vectors = Vectors(layout.vocabulary, recipe.vector, random) if layout.tokens else None
        self.curves: Any = Curves(layout, recipe, random) if layout.positions else None
        self.gains: Any = Gains(size, recipe)
        self.activation = ActivationLayer(recipe.activation)
        self.hidden = [FCLayer(*sizes) for sizes in pairwise((size, *widths))]
        for layer in self.hidden:
            shape = layer.in_size, layer.out_size
            layer.weights = random.normal(0, 1 / math.sqrt(layer.in_size), shape)
            layer.lr_scale = recipe.rate
        self.start = start.astype(np.float32)
        self.add_parameter("head", np.zeros((widths[-1], len(start))))
        self.add_parameter("offset", np.zeros(len(start)))

    def forward(self, x: Array) -> Array:
        tokens, positions = self.ends
        parts = [x[:, positions:]]
        if self.vectors is not None:
            parts.append(self.vectors(x[:, :tokens]))
        if self.curves is not None:
            parts.append(self.curves(x[:, tokens:positions]))
        if len(self.cut):
            parts.append((x[:, tokens:positions][:, self.cut] > self.thresholds) * _CUT_SIZE)
        x = np.concatenate(parts, axis=1)
        x = x if self.gains is None else self.gains(x)
        for layer in self.hidden:
            x = self.activation(layer(x))
        return x @ self.head + (self.offset + self.start)

    def finish(self) -> None:
        """After training, do once what no input affects. Its arrays must be on the host."""
        first = self.hidden[0]
        first.weights, self.gains = self.gains(first.weights.T).T, None
        if self.curves is not None:  # not by BLAS, whose rounding may depend on its threads
            self.curves = Lines(
                self.curves.values(multiply=partial(np.einsum, "ks,sf->kf")), self.curves.stretch
            )
