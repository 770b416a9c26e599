"""The ways to convolve. Images and their errors have channels last.

Each takes kernels of (tall, wide, channels of a group, filters), fills the output, and returns its
way back, which gives the gradients of the kernels and of the images.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.ops import Ops
from xpnn.backend.spatial import FoldMatmul, PatchMatmul
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Value, Window, as_matrix, is_contiguous, memory_order, restrided
from xpnn.backend.winograd import Winograd, WinogradGradient, tile_grid
from xpnn_kernels.formulas.winograd import KERNELS, PLANES, along_both_axes

Gradients: TypeAlias = Callable[[Value], tuple[Value, Value]]

# With fewer, changing the tiles costs more than the multiplications that it saves.
_LEAST_CHANNELS = 8
_LEAST_TILES = 32
_LEAST_PIXELS_A_TILE = 8
_MANY_CHANNELS, _LEAST_PIXELS_A_TILE_OF_MANY = 64, 6
# Shifting the kernels about has to be repaid.
_LEAST_PIXELS_TO_SHIFT = 1024
_SHIFTING_OVERHEAD = 1.15
_LEAST_CHANNELS_TO_COPY = 16
_BUNDLE_WITHOUT_VECTORS = 64  # filters; there each product costs a launch, or a call from Python


def convolve(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window
) -> tuple[Value, Gradients]:
    """Kernels with fewer channels than the images divide them, and the filters, into groups."""
    out = ops.empty((images.shape[0], *window.places(*images.shape[1:3]), kernels.shape[-1]))
    way = _best_way(ops.lanes, images, kernels, window, out)
    return out, way(ops, images, kernels, as_matrix(bias), window, out)


def _best_way(
    lanes: int, images: Value, kernels: Value, window: Window, out: Value
) -> Callable[..., Gradients]:
    channels, filters = kernels.shape[2:]
    if channels < images.shape[-1]:
        return _by_channels if (channels, filters) == (1, images.shape[-1]) else _by_groups
    tiles = out.shape[0] * math.prod(tile_grid(out, window.dilation))
    has_many = min(channels, filters) >= _MANY_CHANNELS
    least_pixels = _LEAST_PIXELS_A_TILE_OF_MANY if has_many else _LEAST_PIXELS_A_TILE
    suits_tiles = (
        (window.size, window.stride) == ((3, 3), (1, 1))
        and min(channels, filters) >= _LEAST_CHANNELS
        and tiles >= _LEAST_TILES
        and math.prod(out.shape[:3]) >= least_pixels * tiles
    )
    if lanes and suits_tiles:
        return _by_tiles
    if lanes and (count := _best_neighbours(lanes, window, out)) > 1:
        return partial(_by_neighbours, count=count)
    return _by_patches


def _padded(ops: Ops, images: Value, window: Window) -> Value:
    if (shape := window.padded_shape(images.shape)) == images.shape:
        return images if memory_order(images) == (0, 1, 2, 3) else ops.contiguous(images)
    padded = ops.zeros(shape)
    ops.copy(images, window.inside(padded))
    return padded


def _pixel_rows(images: Value) -> Value:
    """As a matrix. They may be some of the channels of contiguous images."""
    if is_contiguous(images):
        return as_matrix(images)
    shape = math.prod(images.shape[:3]), images.shape[3]
    # An axis of length one may have any stride.
    pixel = min(images.strides[axis] for axis in range(3) if images.shape[axis] > 1)
    return restrided(images, shape, (pixel, images.strides[3]))


def _by_patches(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    """With a patch as a row, this is a dense layer, and has the same three products."""
    patches, matrix = window.patches(_padded(ops, images, window)), ops.rows(kernels)
    ops.emit(PatchMatmul(patches, matrix, bias, _pixel_rows(out)))

    def backward(error: Value) -> tuple[Value, Value]:
        error, gradient = _pixel_rows(error), ops.empty(kernels.shape)
        input_error = ops.empty(images.shape)
        ops.emit(PatchMatmul(patches.transpose(3, 4, 5, 0, 1, 2), error, None, as_matrix(gradient)))
        ops.emit(FoldMatmul(error, matrix.T, window, input_error))
        return gradient, input_error

    return backward


def _best_neighbours(lanes: int, window: Window, out: Value) -> int:
    """How many outputs side by side to compute from one wider patch."""
    wide, stride, (*_, across, filters) = window.size[1], window.stride[1], out.shape
    if window.dilation[1] > 1 or out.size < _LEAST_PIXELS_TO_SHIFT * filters:
        return 1

    def cost(count: int) -> float:
        vectors = math.ceil(count * filters / lanes)
        overhead = _SHIFTING_OVERHEAD if count > 1 else 1
        return (wide + (count - 1) * stride) * vectors / count * overhead

    return min((count for count in range(1, lanes + 1) if across % count == 0), key=cost)


def _by_neighbours(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value, count: int
) -> Gradients:
    """Few filters leave most of a vector empty, so shifted copies of them share it."""
    (tall, wide, channels, filters), (down, across) = kernels.shape, window.stride
    wider = window._replace(size=(tall, wide + (count - 1) * across), stride=(down, count * across))
    shape = (*wider.size, channels, count * filters)

    def copies(shifted: Tensor) -> Tensor:
        strides = (across * shifted.strides[1] + filters, *shifted.strides)
        return restrided(shifted, (count, *kernels.shape), strides)

    def repeated(value: Tensor) -> Tensor:
        return restrided(value, (count, *value.shape), (0, *value.strides))

    def joined(pixels: Value) -> Value:
        return pixels.reshape(*pixels.shape[:2], -1, count * filters)

    shifted, biases = ops.zeros(shape), ops.contiguous(repeated(bias)).reshape(1, -1)
    ops.copy(repeated(kernels), copies(shifted))
    gradients = _by_patches(ops, images, shifted, biases, wider, joined(out))

    def backward(error: Value) -> tuple[Value, Value]:
        by_shifted, input_error = gradients(joined(error))
        gradient = ops.sum_rows(ops.contiguous(copies(by_shifted)).reshape(count, -1))
        return gradient.reshape(*kernels.shape), input_error

    return backward


def _by_tiles(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    images, change = ops.contiguous(images), along_both_axes(KERNELS)

    def changed(kernels: Value, turned: bool = False) -> Value:
        taps = ops.contiguous(kernels).reshape(9, -1)
        planes = ops.matmul(ops.constant(change[:, ::-1] if turned else change), taps)
        return planes.reshape(PLANES, *kernels.shape[2:])

    ops.emit(Winograd(images, changed(kernels), bias, window.padding, out, window.dilation))

    def backward(error: Value) -> tuple[Value, Value]:
        planes, input_error = ops.empty((PLANES, *kernels.shape[2:])), ops.empty(images.shape)
        ops.emit(WinogradGradient(images, error, window.padding, planes, window.dilation))
        # The images' gradient is the error convolved with the kernels turned round.
        turned = changed(kernels.transpose(0, 1, 3, 2), turned=True)
        top, left = (
            span - 1 - edge for span, edge in zip(window.span, window.padding, strict=True)
        )
        ops.emit(Winograd(error, turned, None, (top, left), input_error, window.dilation))
        gradient = ops.matmul(ops.constant(change.T), planes.reshape(PLANES, -1))
        return gradient.reshape(*kernels.shape), input_error

    return backward


def _in_a_slice(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    """For some channels of larger images. Only the way by patches can use them where they lie."""
    way = _best_way(ops.lanes, images, kernels, window, out)
    if way is _by_patches or min(kernels.shape[2:]) < _LEAST_CHANNELS_TO_COPY:
        return _by_patches(ops, images, kernels, bias, window, out)
    gradients = way(ops, images, kernels, bias, window, part := ops.empty(out.shape))
    ops.copy(part, out)
    return lambda error: gradients(ops.contiguous(error))


def _by_groups(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    """A group is an ordinary convolution of some of the channels.

    Narrow groups go in bundles that fill a vector, with their kernels down the diagonal of one.
    """
    tall, wide, channels, _ = kernels.shape
    groups = images.shape[-1] // channels
    filters = kernels.shape[-1] // groups
    most = max((ops.lanes or _BUNDLE_WITHOUT_VECTORS) // filters, 1)
    kernels, bundles = ops.contiguous(kernels), []

    def blocks(value: Value, is_diagonal: bool = False) -> Value:
        """As (tall, wide, channels, group, filters)."""
        *outer, channel, each = value.strides
        group = filters * each + (channels * channel if is_diagonal else 0)
        shape = tall, wide, channels, value.shape[-1] // filters, filters
        return restrided(value, shape, (*outer, channel, group, each))

    for first in range(0, groups, most):
        count = min(most, groups - first)
        taken, given = (slice(first * n, (first + count) * n) for n in (channels, filters))
        bundle = ops.zeros((tall, wide, count * channels, count * filters))
        ops.copy(blocks(kernels[:, :, :, given]), blocks(bundle, is_diagonal=True))
        operands = images[:, :, :, taken], bundle, bias[:, given], window, out[:, :, :, given]
        bundles.append((taken, given, _in_a_slice(ops, *operands)))

    def backward(error: Value) -> tuple[Value, Value]:
        gradient, input_error, by_bundles = ops.empty(kernels.shape), ops.empty(images.shape), []
        for taken, given, gradients in bundles:
            by_bundle, part = gradients(error[:, :, :, given])
            ops.copy(part, input_error[:, :, :, taken])
            by_bundles.append((given, by_bundle))
        for given, by_bundle in by_bundles:  # last, so that threads wait only once to add them up
            ops.copy(blocks(by_bundle, is_diagonal=True), blocks(gradient[:, :, :, given]))
        return gradient, input_error

    return backward


def _by_channels(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    """With a group for each channel there is no product left, and vectors run across the groups."""
    images, taps = ops.contiguous(images), ops.contiguous(kernels[:, :, 0])
    ops.emit(Depthwise(images, taps, bias, window, out))

    def backward(error: Value) -> tuple[Value, Value]:
        by_image, input_error = ops.empty((images.shape[0], *taps.shape)), ops.empty(images.shape)
        ops.emit(DepthwiseGradient(images, error, window, by_image))
        no_bias = ops.zeros(bias.shape)
        ops.emit(Depthwise(error, taps, no_bias, window, input_error, is_transposed=True))
        gradient = ops.sum_rows(by_image.reshape(images.shape[0], -1))
        return gradient.reshape(*kernels.shape), input_error

    return backward
