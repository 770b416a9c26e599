"""What convolutions of images and of sequences share, and the one of sequences."""

import math
from functools import partial

from xpnn.backend.convolution import convolve
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, Window
from xpnn.checks import whole_number
from xpnn.layers import masking
from xpnn.layers.base import Backward, FusedLayer, batch_shape
from xpnn.layers.windows import PADDINGS, padding_name, with_padding
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic


class Convolution(FusedLayer):
    """`weights` is (out_channels, in_channels // groups, *kernel), and He-initialised."""

    groups = 1

    def _declare(
        self, in_channels: int, out_channels: int, kernel: tuple[int, ...], groups: int
    ) -> None:
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.groups = whole_number("groups", groups)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups, {groups}, must divide both in_channels, {in_channels}, "
                f"and out_channels, {out_channels}"
            )
        patch = (self.in_channels // self.groups, *kernel)
        self._parameters.update(
            weights=Parameter((self.out_channels, *patch), spread=math.sqrt(2 / math.prod(patch))),
            bias=Parameter((self.out_channels,)),
        )

    @property
    def _channels(self) -> int:
        """Of its input, as the weights have it."""
        filters, channels = self._parameters["weights"].shape[:2]
        if filters % self.groups:  # a subclass's edits are not checked, and kernels trust this
            raise ValueError(f"groups, {self.groups}, does not divide its {filters} filters")
        return channels * self.groups

    def _convolve(self, ops: Ops, images: Value, window: Window) -> tuple[Value, Backward]:
        """Channels are last in the images, the result and both gradients."""
        weights, bias = self._parameters["weights"], self._parameters["bias"]
        kernels = ops.read(weights).reshape(*weights.shape[:2], *window.size).transpose(2, 3, 1, 0)
        y, gradients = convolve(ops, images, kernels, ops.read(bias), window)

        def backward(error: Value) -> Value:
            ops.add_gradient(bias, ops.sum_columns(arithmetic.copy, error))
            by_kernels, input_error = gradients(error)
            ops.add_gradient(weights, by_kernels.transpose(3, 2, 0, 1))
            return input_error

        return y, backward


def _checked_padding(padding: int | str) -> int | str:
    if isinstance(padding, str):
        return padding_name(padding, (*PADDINGS, "causal"))
    return whole_number("padding", padding, 0)


class Conv1D(Convolution):
    """Slide `out_channels` kernels along sequences of shape (n, length, in_channels).

    The settings are those of `Conv2D`, each a single number. `padding="causal"` puts all the zeros
    first, so that an output depends on no later step. `weights` is (out_channels,
    in_channels // groups, kernel_size), as in PyTorch's Conv1d, whose input has the length last.
    """

    takes_sequences = mixes_steps = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | str = 0,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        self.kernel_size = whole_number("kernel_size", kernel_size)
        self.stride, self.padding = whole_number("stride", stride), _checked_padding(padding)
        self.dilation = whole_number("dilation", dilation)
        self._declare(in_channels, out_channels, (self.kernel_size,), groups)

    def fixed_settings(self) -> tuple[object, ...]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self.in_channels, self.out_channels, *window, self.groups

    def _window(self, length: int) -> Window:
        """A sequence is an image one pixel tall."""
        size, padding = self._parameters["weights"].shape[2], _checked_padding(self.padding)
        stride, dilation = (whole_number(n, getattr(self, n)) for n in ("stride", "dilation"))
        window = Window((1, size), (1, stride), dilation=(1, dilation))
        return with_padding(
            window, padding if isinstance(padding, str) else (0, padding), (1, length)
        )

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        channels = self._channels
        if x.ndim != 3 or x.shape[2] != channels:
            hint = ""
            if x.ndim == 3 and x.shape[1] == channels:
                hint = "; it looks channels-first, so pass x.transpose(0, 2, 1)"
            elif x.ndim == 2 and channels == 1:
                hint = "; add the last axis with x[:, :, None]"
            wanted = batch_shape(("length", channels))
            raise ValueError(f"expected sequences of shape {wanted}{hint}")
        length = x.shape[1]
        window = self._window(length)
        if window.places(1, length)[1] < 1:
            padding = f" with a padding of {window.padding[1]}" if window.padding[1] else ""
            raise ValueError(
                f"the kernel spans {window.span[1]} steps, and the sequence has {length}{padding}"
            )
        if ops.carried is not None:
            return self._going_on(ops, x, window)
        return self._slid(ops, x, window) if ops.mask is None else self._masked(ops, x, window)

    def _slid(self, ops: Ops, x: Value, window: Window) -> tuple[Value, Backward]:
        count, length, _ = x.shape
        y, backward = self._convolve(ops, ops.contiguous(x).reshape(count, 1, length, -1), window)

        def sequence_backward(error: Value) -> Value:
            return backward(ops.contiguous(error).reshape(*y.shape)).reshape(*x.shape)

        return y.reshape(count, *y.shape[2:]), sequence_backward

    def _masked(self, ops: Ops, x: Value, window: Window) -> tuple[Value, Backward]:
        """A stride counts from each sequence's first step, so those are lined up."""
        mask, stride = ops.mask, window.stride[1]
        masking.require_mask_shape(mask.shape[:2], x.shape)
        require_own_padding(self)
        unmask: Backward = partial(masking.zeroed, ops, mask=mask)
        if stride == 1:
            x = unmask(x)
        else:
            lineup = masking.Lineup(ops, mask)
            x, mask, unmask = lineup.left(x), lineup.left(mask), lineup.back
        y, backward = self._slid(ops, x, window)
        ops.mask = masking.after_window(ops, mask, steps_lost(window), stride)
        return y, lambda error: unmask(backward(error))

    def _going_on(self, ops: Ops, x: Value, window: Window) -> tuple[Value, Backward]:
        """The last steps of earlier calls take the place of its zeros."""
        (count, length, width), reach = x.shape, reach_back(window)
        if not reach:
            return self._slid(ops, x, window)
        lineup = None if ops.mask is None else masking.Lineup(ops, ops.mask)
        left, back = (ops.contiguous,) * 2 if lineup is None else (lineup.left, lineup.back)
        last = ops.carried.kept((count, reach, width))
        both = ops.empty((count, reach + length, width))
        ops.copy(last, both[:, :reach])
        ops.copy(left(x), both[:, reach:])
        if lineup is None:
            ops.copy(both[:, length:], last)
        else:
            masking.copy_after_count(ops, both, ops.mask, last)
        y, backward = self._slid(ops, both, window._replace(padding=(0, 0), surplus=(0, 0)))
        return back(y), lambda error: back(ops.contiguous(backward(left(error))[:, reach:]))


def steps_lost(window: Window) -> int:
    """How much shorter the window makes a sequence, before any stride."""
    return window.span[1] - 1 - 2 * window.padding[1] - window.surplus[1]


def reach_back(window: Window) -> int:
    """How many steps of earlier calls it needs, to go on from a state."""
    reach = window.span[1] - 1
    if window.stride[1] > 1 or window.padding[1] != reach or steps_lost(window):
        raise ValueError('to go on from a state, Conv1D needs padding="causal" and no stride')
    return reach


def require_own_padding(layer: Conv1D) -> None:
    """For padded sequences, each of which must get what it would get alone."""
    if layer.padding == "same" and layer.stride > 1:
        raise ValueError(
            'with a stride, padding="same" depends on the length of each padded sequence; '
            "give the padding as a number"
        )
