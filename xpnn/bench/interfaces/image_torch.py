"""The image cases in PyTorch, with fused Adam: eager in its faster memory format, or compiled."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import xpnn
from xpnn.bench.interfaces.image_cases import Skip


class _Applied(nn.Module):
    """A function of the input, and of the modules that it is given."""

    def __init__(self, function: Callable[..., Tensor], *inner: nn.Module) -> None:
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(inner)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.inner)


def _crop(size: int, padding: int, x: Tensor) -> Tensor:
    """The whole batch by one index."""
    windows = functional.pad(x, [padding] * 4).unfold(2, size, 1).unfold(3, size, 1)
    top, left = (torch.randint(choices, (len(x),)) for choices in windows.shape[2:4])
    return windows[torch.arange(len(x)), :, top, left]


def _flip(x: Tensor) -> Tensor:
    return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)


def _with_weights(module: Any, weights: np.ndarray) -> nn.Module:
    module.weight.data.copy_(torch.tensor(weights).reshape(module.weight.shape))
    module.bias.data.zero_()
    return module


def _module(layer: Any) -> nn.Module:
    settings: Any = layer.fixed_settings()
    match layer:
        case xpnn.Conv2D():
            return _with_weights(nn.Conv2d(*settings), layer.weights)
        case xpnn.Conv1D(padding="causal"):  # as an image one pixel tall, for the choice of format
            inputs, outputs, size, _, _, gap, _ = settings
            convolution = nn.Conv2d(inputs, outputs, (1, size), dilation=(1, gap))
            before = nn.ZeroPad2d(((size - 1) * gap, 0, 0, 0))
            return nn.Sequential(before, _with_weights(convolution, layer.weights))
        case xpnn.FCLayer():
            return _with_weights(nn.Linear(*layer.weights.shape), layer.weights.T)
        case xpnn.ActivationLayer(name="relu"):
            return nn.ReLU(inplace=True)
        case xpnn.BatchNorm():
            return nn.BatchNorm2d(*settings)
        case xpnn.MaxPool2D():
            return nn.MaxPool2d(*settings)
        case xpnn.AvgPool2D():
            return nn.AvgPool2d(*settings)
        case xpnn.GlobalAvgPool():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case xpnn.Upsample2D():
            return nn.Upsample(scale_factor=settings[0], mode=layer.mode)
        case xpnn.RandomCrop():
            return _Applied(partial(_crop, *settings))
        case xpnn.RandomFlip():
            return _Applied(_flip)
        case xpnn.Residual():
            return _Applied(lambda x, main: x + main(x), _chain(layer.layers))
        case Skip():
            return _Applied(lambda x, inner: torch.cat([x, inner(x)], 1), _chain(layer.inner))
    raise TypeError(f"unknown layer {layer}")


def _chain(layers: Sequence[Any]) -> Any:
    return nn.Sequential(*map(_module, layers))


def fastest_epoch(
    layers: Sequence[Any], x: np.ndarray, y: np.ndarray, batch: int, rate: float, compiled: bool
) -> Callable[[], float]:
    """A function that trains for an epoch, from the layers' weights, and gives its mean loss."""
    images = torch.tensor(x) if x.ndim == 4 else torch.tensor(x).mT[:, :, None]

    def trainer(layout: torch.memory_format) -> Callable[[], float]:
        model = _chain(layers).to(memory_format=layout)
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        inputs = images.contiguous(memory_format=layout).split(batch)
        targets = torch.tensor(y).split(batch)

        def loss_of(samples: Tensor, classes: Tensor) -> Tensor:
            return functional.cross_entropy(model(samples), classes)

        criterion = torch.compile(loss_of, dynamic=False) if compiled else loss_of

        def epoch() -> float:
            total = 0.0
            for samples, classes in zip(inputs, targets, strict=True):
                optimizer.zero_grad()
                loss = criterion(samples, classes)
                loss.backward()
                optimizer.step()
                total += loss.item()
            return total / len(inputs)

        return epoch

    def seconds(layout: torch.memory_format) -> float:
        (epoch := trainer(layout))()
        start = time.perf_counter()
        epoch()
        return time.perf_counter() - start

    if compiled:  # the compiler chooses the format of what lies between the layers
        torch.compiler.reset()
        return trainer(torch.channels_last)
    return trainer(min((torch.channels_last, torch.contiguous_format), key=seconds))
