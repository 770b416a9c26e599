"""One network of an ensemble."""

import math
from itertools import compress, pairwise

import numpy as np

from xpnn.activations import swish
from xpnn.backend.arrays import Array
from xpnn.estimators.tabular.features import Layout
from xpnn.estimators.tabular.recipes import Recipe
from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout


class Holder(BaseLayer):
    """The tracer does not read xpnn's own code, so a layer here must name the layers it holds."""

    def _watched(self) -> list[str]:
        is_held = {k: isinstance(v, BaseLayer | list) for k, v in vars(self).items()}
        return [*super()._watched(), *compress(is_held, is_held.values())]


class Curves(BaseLayer):
    """A few learned functions of each number, which are straight between its knots.

    Their values at the knots are sums of steps, for sharp thresholds, and of waves, for trends.
    """

    def __init__(self, knots: tuple[int, ...], recipe: Recipe, random: np.random.Generator) -> None:
        self.columns, self.width, most = len(knots), recipe.curves, max(knots)
        place = np.arange(most + 1)[:, None]
        steps = (place > np.arange(most - 1)) * recipe.step_size
        turns = np.arange(1, recipe.waves + 1)
        waves = np.cos(np.pi * turns * place / (most - 1)) / turns**recipe.wave_fall
        self.basis = np.hstack(
            [waves, steps - steps.mean(axis=0), (place == np.arange(most)) * recipe.spike][
                : 2 + bool(recipe.spike)
            ]
        ).astype(np.float32)
        self.stretch = np.array([(most - 1) // (count - 1) for count in knots], np.float32)
        mix = np.zeros((self.basis.shape[1], self.columns * self.width))
        mix[: recipe.waves] = random.normal(0, recipe.wave_init, (recipe.waves, mix.shape[1]))
        self.add_parameter("learned", mix)

    def forward(self, x: Array) -> Array:
        x = x * self.stretch
        knot = np.floor(x)
        row = knot * self.columns + np.arange(self.columns)
        values = (self.basis[:-1] @ self.learned).reshape(-1, self.width)
        slopes = (np.diff(self.basis, axis=0) @ self.learned).reshape(-1, self.width)
        return (values[row] + (x - knot)[..., None] * slopes[row]).reshape(len(x), -1)


class Vectors(BaseLayer):
    """A learned vector for each token."""

    def __init__(self, count: int, width: int, random: np.random.Generator) -> None:
        self.add_parameter("learned", random.normal(0, 0.1, (count, width)))

    def forward(self, x: Array) -> Array:
        return self.learned[x].reshape(len(x), -1)


class Gains(BaseLayer):
    """A learned scale for each input, by which a useless one is turned off."""

    def __init__(self, size: int) -> None:
        self.add_parameter("learned", np.ones(size))

    def forward(self, x: Array) -> Array:
        return x * self.learned


class Member(Holder):
    """Embeddings, then dense layers. It starts by giving `start` for every row."""

    def __init__(self, layout: Layout, start: np.ndarray, recipe: Recipe, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.ends = layout.tokens, layout.tokens + layout.positions
        size = layout.tokens * recipe.vector + layout.positions * recipe.curves + layout.plain
        self.vectors = Vectors(layout.vocabulary, recipe.vector, random) if layout.tokens else None
        self.curves = Curves(layout.knots, recipe, random) if layout.positions else None
        self.gains = Gains(size)
        for part, scale in zip((self.vectors, self.curves, self.gains), recipe.scales, strict=True):
            if part is not None:
                part.lr_scale = scale
        self.hidden = [FCLayer(*sizes) for sizes in pairwise((size, *recipe.widths))]
        for layer in self.hidden:
            layer.weights = random.normal(
                0, recipe.init / math.sqrt(layer.in_size), layer.weights.shape
            )
        self.dropout = Dropout(recipe.dropout)
        self.start = start.astype(np.float32)
        self.add_parameter("head", np.zeros((recipe.widths[-1], len(start))))
        self.add_parameter("offset", np.zeros(len(start)))

    def forward(self, x: Array) -> Array:
        tokens, positions = self.ends
        parts = [x[:, positions:]]
        if self.vectors is not None:
            parts.append(self.vectors(x[:, :tokens]))
        if self.curves is not None:
            parts.append(self.curves(x[:, tokens:positions]))
        x = self.gains(np.concatenate(parts, axis=1))
        for layer in self.hidden:
            x = self.dropout(swish(layer(x)))
        return x @ self.head + (self.offset + self.start)
