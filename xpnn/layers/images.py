"""Convolution and pooling, on (n, channels, height, width).

In memory an image has its channels last, which makes a patch a few contiguous runs. These layers
return transposed views, so that the next one finds its input already in that order.
"""

import math
from typing import TypeAlias

from xpnn.backend.convolution import convolve
from xpnn.backend.ops import Ops
from xpnn.backend.spatial import Pool, Unpool
from xpnn.backend.views import Value, Window
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer, batch_shape
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic

Pair: TypeAlias = int | tuple[int, int]
"""One number for both directions, or (down, across)."""


def _pair(name: str, value: Pair, least: int = 1) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be a number or a pair (down, across), not {value!r}")
    return whole_number(name, both[0], least), whole_number(name, both[1], least)


def _brief(pair: Pair) -> Pair:
    return pair[0] if isinstance(pair, tuple) and pair[0] == pair[1] else pair


def require_images(x: Value, channels: int | None = None) -> None:
    if x.ndim == 4 and channels in (None, x.shape[1]):
        return
    hint = ""
    if x.ndim == 4 and x.shape[3] == channels:
        hint = "; it looks channels-last, so pass x.transpose(0, 3, 1, 2)"
    elif x.ndim == 3 and channels == 1:
        hint = "; add the channel axis with x[:, None]"
    wanted = batch_shape((channels or "channels", "height", "width"))
    raise ValueError(f"expected images of shape {wanted}{hint}")


def channels_last(ops: Ops, images: Value) -> Value:
    return ops.contiguous(images.transpose(0, 2, 3, 1))


def channels_first(images: Value) -> Value:
    return images.transpose(0, 3, 1, 2)


def _places(window: Window, images: Value) -> tuple[int, int]:
    places = window.places(*images.shape[1:3])
    if min(places) < 1:
        padding = f" with a padding of {window.padding}" if any(window.padding) else ""
        raise ValueError(
            f"the kernel, {window.size}, is larger than the image, {images.shape[1:3]}{padding}"
        )
    return places


class Conv2D(FusedLayer):
    """Slide `out_channels` kernels over the image, as PyTorch's Conv2d does.

    `weights` is (out_channels, in_channels, height, width) and He-initialised. Padding is zeros.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
    ) -> None:
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride, self.padding = _pair("stride", stride), _pair("padding", padding, least=0)
        patch = (self.in_channels, *self.kernel_size)
        self._parameters.update(
            weights=Parameter((self.out_channels, *patch), spread=math.sqrt(2 / math.prod(patch))),
            bias=Parameter((self.out_channels,)),
        )

    def fixed_settings(self) -> tuple[object, ...]:
        pairs = (self.kernel_size, self.stride, self.padding)
        return self.in_channels, self.out_channels, *map(_brief, pairs)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        weights, bias = self._parameters["weights"], self._parameters["bias"]
        _, channels, tall, wide = weights.shape
        require_images(x, channels)
        window = Window(
            (tall, wide), _pair("stride", self.stride), _pair("padding", self.padding, 0)
        )
        images, kernels = x.transpose(0, 2, 3, 1), ops.read(weights).transpose(2, 3, 1, 0)
        _places(window, images)
        y, gradients = convolve(ops, images, kernels, ops.read(bias), window)

        def backward(error: Value) -> Value:
            error = channels_last(ops, error)
            ops.add_gradient(bias, ops.sum_columns(arithmetic.copy, error))
            by_kernels, input_error = gradients(error)
            ops.add_gradient(weights, by_kernels.transpose(3, 2, 0, 1))
            return channels_first(input_error)

        return channels_first(y), backward


def _pool(ops: Ops, images: Value, window: Window, takes_max: bool) -> tuple[Value, Backward]:
    """Channels are last in the images, the result and both gradients."""
    out = ops.empty((images.shape[0], *_places(window, images), images.shape[3]))
    pool = Pool(images, window, takes_max, out)
    ops.emit(pool)

    def backward(error: Value) -> Value:
        input_error = ops.empty(images.shape)
        ops.emit(Unpool(pool, error, input_error))
        return input_error

    return out, backward


class _Pool2D(FusedLayer):
    _takes_max: bool

    def __init__(self, size: Pair, stride: Pair | None = None) -> None:
        self.size = _pair("size", size)
        self.stride = None if stride is None else _pair("stride", stride)

    def fixed_settings(self) -> tuple[object, ...]:
        return _brief(self.size), self.stride and _brief(self.stride)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        require_images(x)
        window = Window(_pair("size", self.size), _pair("stride", self.stride or self.size))
        y, backward = _pool(ops, channels_last(ops, x), window, self._takes_max)
        return channels_first(y), lambda error: channels_first(backward(channels_last(ops, error)))


class MaxPool2D(_Pool2D):
    """The largest value in each window. `stride` defaults to `size`; a ragged edge is dropped."""

    _takes_max = True


class AvgPool2D(_Pool2D):
    """The mean of each window. `stride` defaults to `size`; a ragged edge is dropped."""

    _takes_max = False


class GlobalAvgPool(FusedLayer):
    """The mean over an image's pixels, giving (n, channels), or a sequence's steps, (n, width)."""

    takes_sequences = True

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        is_sequence = x.ndim == 3
        if is_sequence:
            images = ops.contiguous(x).reshape(x.shape[0], 1, *x.shape[1:])
        else:
            require_images(x)
            images = channels_last(ops, x)
        whole = images.shape[1], images.shape[2]
        y, unpool = _pool(ops, images, Window(whole, whole), takes_max=False)

        def backward(error: Value) -> Value:
            spread = unpool(error.reshape(*y.shape))
            return spread.reshape(*x.shape) if is_sequence else channels_first(spread)

        return y.reshape(x.shape[0], -1), backward
