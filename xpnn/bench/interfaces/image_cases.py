"""Small networks of each kind of convolution and image layer, trained beside PyTorch's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpnn
from xpnn import ActivationLayer, BatchNorm, Conv1D, Conv2D, MaxPool2D, Residual, Upsample2D
from xpnn.bench.interfaces.case import Case, Job, Rival

BATCH, STEPS, CLASSES, RATE = 32, 8, 10, 1e-3


class Skip(xpnn.BaseLayer):
    """One level of a U-Net: its input's channels, then those of what its layers make of it."""

    def __init__(self, *inner: xpnn.BaseLayer) -> None:
        self.inner = list(inner)

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x
        for layer in self.inner:
            y = layer(y)
        return np.concatenate([x, y], axis=1)


def _activated(*layers: xpnn.BaseLayer) -> list[Any]:
    return [one for layer in layers for one in (layer, ActivationLayer("relu"))]


def _same(inputs: int, outputs: int, size: int = 3, **options: Any) -> Conv2D:
    return Conv2D(inputs, outputs, size, padding="same", **options)


def _dilated() -> list[Any]:
    return _activated(_same(3, 32), *(_same(32, 32, dilation=gap) for gap in (2, 4, 8)))


def _grouped() -> list[Any]:
    stem = Conv2D(3, 128, 2, stride=2)
    return _activated(stem, *(_same(128, 128, groups=groups) for groups in (32, 16, 4)))


def _depthwise() -> list[Any]:
    sizes = (_same(64, 64, size, groups=64) for size in (3, 5, 3))
    return _activated(Conv2D(3, 64, 1), Conv2D(64, 64, 3, 2, 1, groups=64), *sizes)


def _mobile() -> list[Any]:
    def block() -> Residual:
        wide = [Conv2D(24, 144, 1), *_activated(BatchNorm(144)), _same(144, 144, groups=144)]
        return Residual([*wide, *_activated(BatchNorm(144)), Conv2D(144, 24, 1), BatchNorm(24)])

    return [*_activated(Conv2D(3, 24, 3, 2, 1)), block(), block()]


def _pools() -> list[Any]:
    return [*_activated(Conv2D(3, 64, 1)), MaxPool2D(3, 2, 1), xpnn.AvgPool2D(3, 1, 1)]


def _causal() -> list[Any]:
    return _activated(*(Conv1D(64, 64, 3, padding="causal", dilation=2**n) for n in range(4)))


def _unet() -> list[Any]:
    def level(width: int, *inner: Any) -> list[Any]:
        below = [MaxPool2D(2), *_activated(_same(width, 2 * width)), *inner, Upsample2D(2)]
        return [Skip(*below), *_activated(_same(3 * width, width))]

    return [*_activated(_same(3, 16)), *level(16, *level(32))]


def _augmented() -> list[Any]:
    return [xpnn.RandomCrop(32, padding=4), xpnn.RandomFlip(), *_activated(Conv2D(3, 16, 4, 4))]


class Model(NamedTuple):
    description: str
    layers: Callable[[], list[Any]]
    width: int
    """Of their output, whose mean over the pixels or steps goes to a dense layer."""
    sample: tuple[int, ...] = (3, 32, 32)


MODELS = {
    "dilated": Model("3x3 kernels dilated by 2, 4 and 8", _dilated, 32),
    "grouped": Model("128 channels in 32, 16 and 4 groups", _grouped, 128),
    "depthwise": Model("depthwise 3x3 and 5x5 kernels", _depthwise, 64),
    "mobile": Model("two inverted residual blocks", _mobile, 24),
    "pools": Model("padded pools", _pools, 64),
    "causal": Model("four causal Conv1D layers", _causal, 64, (128, 64)),
    "unet": Model("a U-Net of three levels", _unet, 16),
    "augmented": Model("random crops and flips", _augmented, 16),
}


def _training(
    is_peer: bool, folder: Path | None, model: Model, batch: int = BATCH, compiled: bool = False
) -> Job:
    """Both sides start from the same weights, and see the same batches."""
    random = np.random.default_rng(0)
    y = random.integers(CLASSES, size=STEPS * batch)
    x = random.standard_normal((len(y), *model.sample), np.float32)
    x += np.expand_dims(y / CLASSES, tuple(range(1, x.ndim)))
    layers = [*model.layers(), xpnn.GlobalAvgPool(), xpnn.FCLayer(model.width, CLASSES)]
    net, losses = xpnn.Network(layers, "cross_entropy", seed=0, device="cpu"), list[float]()
    if is_peer:
        from xpnn.bench.interfaces.image_torch import fastest_epoch

        epoch = fastest_epoch(layers, x, y, batch, RATE, compiled)
    else:
        fit = partial(net.fit, optimizer=xpnn.Adam(RATE), shuffle=False, verbose=False)

        def epoch() -> float:
            return fit(x, y, 1, batch).loss[-1]

    return Job(lambda: losses.append(epoch()), lambda: losses[-1])


CASES = [
    Case(
        f"conv-{name}",
        f"{STEPS} steps, {model.description}",
        (Rival("torch", "torch"), Rival("torch-compile", "torch", {"compiled": True})),
        partial(_training, model=model),
    )
    for name, model in MODELS.items()
]
