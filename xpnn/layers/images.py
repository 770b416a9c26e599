"""Convolution and pooling, on (n, channels, height, width).

In memory an image has its channels last, which makes a patch a few contiguous runs. These layers
return transposed views, so that the next one finds its input already in that order.
"""

from xpnn.backend.carried import NEEDS_ALL_STEPS
from xpnn.backend.ops import Ops
from xpnn.backend.spatial import Pool, Unpool
from xpnn.backend.views import Value, Window
from xpnn.layers.base import Backward, FusedLayer, batch_shape
from xpnn.layers.convolution import Convolution
from xpnn.layers.masking import mean_over_steps, require_mask_shape
from xpnn.layers.windows import Pair, brief, checked_padding, pair, require_room, with_padding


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


def turned(ops: Ops, y: Value, backward: Backward) -> tuple[Value, Backward]:
    """A layer's result, from an output and a way back that both have channels last."""
    return channels_first(y), lambda error: channels_first(backward(channels_last(ops, error)))


class ImageLayer(FusedLayer):
    """A layer that takes images of any height and width, and nothing else."""


class Conv2D(Convolution, ImageLayer):
    """Slide `out_channels` kernels over the image, as PyTorch's Conv2d does.

    `padding` is a count of zeros on each side, or "same", for an output of ceil(side / stride).
    A kernel's taps are `dilation` pixels apart. Each of the `groups` has its own share of the
    input's channels and of the output's; with `groups=in_channels` the convolution is depthwise.
    `weights` is (out_channels, in_channels // groups, height, width) and He-initialised.
    """

    dilation = (1, 1)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
    ) -> None:
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride, self.padding = pair("stride", stride), checked_padding(padding)
        self.dilation = pair("dilation", dilation)
        self._declare(in_channels, out_channels, self.kernel_size, groups)

    def fixed_settings(self) -> tuple[object, ...]:
        pairs = (self.kernel_size, self.stride, self.padding, self.dilation)
        return self.in_channels, self.out_channels, *map(brief, pairs), self.groups

    def _window(self, height: int, width: int) -> Window:
        tall, wide = self._parameters["weights"].shape[2:]
        stride, dilation = pair("stride", self.stride), pair("dilation", self.dilation)
        window = Window((tall, wide), stride, dilation=dilation)
        return with_padding(window, checked_padding(self.padding), (height, width))

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        require_images(x, self._channels)
        images, window = x.transpose(0, 2, 3, 1), self._window(*x.shape[2:])
        require_room(window, images)
        return turned(ops, *self._convolve(ops, images, window))


def _pool(ops: Ops, images: Value, window: Window, takes_max: bool) -> tuple[Value, Backward]:
    """Channels are last in the images, the result and both gradients."""
    require_room(window, images)
    out = ops.empty((images.shape[0], *window.places(*images.shape[1:3]), images.shape[3]))
    pool = Pool(ops.contiguous(images), window, takes_max, out)
    ops.emit(pool)

    def backward(error: Value) -> Value:
        input_error = ops.empty(images.shape)
        ops.emit(Unpool(pool, error, input_error))
        return input_error

    return out, backward


class _Pool2D(ImageLayer):
    _takes_max: bool
    padding: tuple[int, int] | str = (0, 0)

    def __init__(self, size: Pair, stride: Pair | None = None, padding: Pair | str = 0) -> None:
        self.size = pair("size", size)
        self.stride = None if stride is None else pair("stride", stride)
        self.padding = checked_padding(padding)
        self._window(1, 1)

    def fixed_settings(self) -> tuple[object, ...]:
        return brief(self.size), brief(self.stride), brief(self.padding)

    def _window(self, height: int, width: int) -> Window:
        window = Window(pair("size", self.size), pair("stride", self.stride or self.size))
        window = with_padding(window, checked_padding(self.padding), (height, width))
        if any(2 * edge > side for edge, side in zip(window.padding, window.size, strict=True)):
            raise ValueError(
                f"a pool's padding, {brief(window.padding)}, can be at most half its size, "
                f"{brief(window.size)}"
            )
        return window

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        require_images(x)
        images, window = x.transpose(0, 2, 3, 1), self._window(*x.shape[2:])
        return turned(ops, *_pool(ops, images, window, self._takes_max))


class MaxPool2D(_Pool2D):
    """The largest value in each window. `stride` defaults to `size`; a ragged edge is dropped.

    `padding` is at most half of `size`, or "same". It is never the largest value.
    """

    _takes_max = True


class AvgPool2D(_Pool2D):
    """The mean of each window. `stride` defaults to `size`; a ragged edge is dropped.

    `padding` is at most half of `size`, or "same". Its zeros count in the mean, as in PyTorch.
    """

    _takes_max = False


class GlobalAvgPool(FusedLayer):
    """The mean over an image's pixels, giving (n, channels), or a sequence's steps, (n, width)."""

    takes_sequences = mixes_steps = True

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        is_sequence, mask, ops.mask = x.ndim == 3, ops.mask, None
        if is_sequence and ops.carried is not None:
            raise ValueError(NEEDS_ALL_STEPS)
        if mask is not None:
            require_mask_shape(mask.shape[:2], x.shape)
            return mean_over_steps(ops, x, mask)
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
