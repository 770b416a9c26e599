"""One network of an ensemble."""

import math
from itertools import compress, pairwise

import numpy as np
import xpnn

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

    def __init__(self, layout: Layout, recipe: Recipe, random: np.random.Generator) -> None:
        knots = layout.knots
        self.columns, self.width, most = len(knots), recipe.curves, max(knots)
        place = np.linspace(0, 1, most)[:, None]
        count = min(recipe.ramps, most - 1)
        steps = np.clip(place * count - np.arange(count), 0, 1) * recipe.step_size
        waves = np.cos(np.pi * np.arange(1, recipe.waves + 1) * place) * recipe.wave_size
        self.basis = np.hstack([waves, steps - steps.mean(axis=0)]).astype(np.float32)
        self.stretch = np.array([(most - 1) // (count - 1) for count in knots], np.float32)
        self.spike = np.repeat(layout.is_discrete, self.width) * np.float32(recipe.spike)
        learned = np.zeros((self.basis.shape[1] + most, self.columns * self.width))
        learned[: recipe.waves] = random.normal(0, recipe.wave_init, learned[: recipe.waves].shape)
        self.add_parameter("learned", learned)

    def forward(self, x: Array) -> Array:
        knots, shapes = self.basis.shape
        values = self.basis @ self.learned[:shapes] + self.spike * self.learned[shapes:]
        slopes = (values[1:] - values[:-1]).reshape(-1, self.width)
        x = x * self.stretch
        knot = np.minimum(np.floor(x), knots - 2)
        row = knot * self.columns + np.arange(self.columns)
        between = values.reshape(-1, self.width)[row] + (x - knot)[..., None] * slopes[row]
        return between.reshape(len(x), -1)


class Vectors(BaseLayer):
    """A learned vector for each token."""

    def __init__(self, count: int, width: int, random: np.random.Generator) -> None:
        self.add_parameter("learned", random.normal(0, 0.1, (count, width)))

    def forward(self, x: Array) -> Array:
        return self.learned[x].reshape(len(x), -1)


class Gains(BaseLayer):
    """A learned scale for each input, by which a useless one is turned off."""

    def __init__(self, first: np.ndarray) -> None:
        self.add_parameter("learned", first)

    def forward(self, x: Array) -> Array:
        return x * self.learned


class Member(Holder):
    """Embeddings, then dense layers. It starts by giving `start` for every row."""

    def __init__(self, layout: Layout, start: np.ndarray, recipe: Recipe, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.ends = layout.tokens, layout.tokens + layout.positions
        size = layout.tokens * recipe.vector + layout.positions * recipe.curves + layout.plain
        self.vectors = Vectors(layout.vocabulary, recipe.vector, random) if layout.tokens else None
        self.curves = Curves(layout, recipe, random) if layout.positions else None
        first = np.full(size, recipe.plain_gain)
        first[size - layout.positions * recipe.curves :] = recipe.gain
        self.gains = Gains(first)
        self.act = recipe.act
        self.last = Dropout(recipe.last_dropout)
        for part, scale in zip((self.vectors, self.curves, self.gains), recipe.scales, strict=True):
            if part is not None:
                part.lr_scale = scale
        self.hidden = [FCLayer(a, b * (1 + (recipe.act == "glu"))) for a, b in pairwise((size, *recipe.widths))]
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
            x = layer(x)
            if self.act == "glu":
                h = x.shape[1] // 2
                x = swish(x[:, :h]) * x[:, h:]
            else:
                x = getattr(xpnn, self.act)(x)
            x = self.dropout(x)
        return self.last(x) @ self.head + (self.offset + self.start)
