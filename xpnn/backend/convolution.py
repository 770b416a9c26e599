"""The three ways to convolve. Images and their errors have channels last.

Each takes kernels of (tall, wide, channels, filters), and returns the output and its way back,
which gives the gradients of the kernels and of the images.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from xpnn.backend.ops import Ops
from xpnn.backend.spatial import FoldMatmul, PatchMatmul
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Value, Window, as_matrix
from xpnn.backend.winograd import Winograd, WinogradGradient, tile_grid
from xpnn_kernels.formulas.winograd import KERNELS, PLANES, along_both_axes

Gradients: TypeAlias = Callable[[Value], tuple[Value, Value]]

# With fewer, changing the tiles costs more than the multiplications that it saves.
_LEAST_CHANNELS = 8
_LEAST_TILES = 32
_LEAST_PIXELS_A_TILE = 8
# Shifting the kernels about has to be repaid.
_LEAST_GROUPED_PIXELS = 1024
_GROUP_OVERHEAD = 1.15


def convolve(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window
) -> tuple[Value, Gradients]:
    places = window.places(*images.shape[1:3])
    out = ops.empty((images.shape[0], *places, kernels.shape[-1]))
    tiles = out.shape[0] * math.prod(tile_grid(out))
    suits_tiles = (
        (window.size, window.stride) == ((3, 3), (1, 1))
        and min(kernels.shape[2:]) >= _LEAST_CHANNELS
        and tiles >= _LEAST_TILES
        and math.prod(out.shape[:3]) >= _LEAST_PIXELS_A_TILE * tiles
    )
    way: Callable[..., Gradients] = _by_patches
    if ops.lanes and suits_tiles:
        way = _by_tiles
    elif ops.lanes and (group := _best_group(ops.lanes, window, out)) > 1:
        way = partial(_by_groups, group=group)
    return out, way(ops, images, kernels, as_matrix(bias), window, out)


def _padded(ops: Ops, images: Value, padding: tuple[int, int]) -> Value:
    if not any(padding):
        return ops.contiguous(images)
    (count, height, width, channels), (top, left) = images.shape, padding
    padded = ops.zeros((count, height + 2 * top, width + 2 * left, channels))
    ops.copy(images, padded[:, top : top + height, left : left + width])
    return padded


def _by_patches(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value
) -> Gradients:
    """With a patch as a row, this is a dense layer, and has the same three products."""
    patches, matrix = window.patches(_padded(ops, images, window.padding)), ops.rows(kernels)
    ops.emit(PatchMatmul(patches, matrix, bias, as_matrix(out)))

    def backward(error: Value) -> tuple[Value, Value]:
        error, gradient = as_matrix(error), ops.empty(kernels.shape)
        input_error = ops.empty(images.shape)
        ops.emit(PatchMatmul(patches.transpose(3, 4, 5, 0, 1, 2), error, None, as_matrix(gradient)))
        ops.emit(FoldMatmul(error, matrix.T, window, input_error))
        return gradient, input_error

    return backward


def _best_group(lanes: int, window: Window, out: Value) -> int:
    """How many outputs side by side to compute from one wider patch."""
    wide, stride, (*_, across, filters) = window.size[1], window.stride[1], out.shape

    def cost(group: int) -> float:
        vectors = math.ceil(group * filters / lanes)
        return (
            (wide + (group - 1) * stride) * vectors / group * (_GROUP_OVERHEAD if group > 1 else 1)
        )

    is_large = out.size >= _LEAST_GROUPED_PIXELS * filters
    return min((g for g in range(1, lanes + 1) if across % g == 0), key=cost) if is_large else 1


def _by_groups(
    ops: Ops, images: Value, kernels: Value, bias: Value, window: Window, out: Value, group: int
) -> Gradients:
    """Few filters leave most of a vector empty, so shifted copies of them share it."""
    (tall, wide, channels, filters), (down, across) = kernels.shape, window.stride
    wider = Window((tall, wide + (group - 1) * across), (down, group * across), window.padding)
    shape = (*wider.size, channels, group * filters)

    def copies(shifted: Tensor) -> Tensor:
        strides = (across * shifted.strides[1] + filters, *shifted.strides)
        return replace(shifted, shape=(group, *kernels.shape), strides=strides)

    def repeated(value: Tensor) -> Tensor:
        return replace(value, shape=(group, *value.shape), strides=(0, *value.strides))

    def grouped(pixels: Value) -> Value:
        return pixels.reshape(*pixels.shape[:2], -1, group * filters)

    shifted, biases = ops.zeros(shape), ops.contiguous(repeated(bias)).reshape(1, -1)
    ops.copy(repeated(kernels), copies(shifted))
    gradients = _by_patches(ops, images, shifted, biases, wider, grouped(out))

    def backward(error: Value) -> tuple[Value, Value]:
        by_shifted, input_error = gradients(grouped(error))
        gradient = ops.sum_rows(ops.contiguous(copies(by_shifted)).reshape(group, -1))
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

    ops.emit(Winograd(images, changed(kernels), bias, window.padding, out))

    def backward(error: Value) -> tuple[Value, Value]:
        planes, input_error = ops.empty((PLANES, *kernels.shape[2:])), ops.empty(images.shape)
        ops.emit(WinogradGradient(images, error, window.padding, planes))
        # The images' gradient is the error convolved with the kernels turned round.
        turned = changed(kernels.transpose(0, 1, 3, 2), turned=True)
        padding = 2 - window.padding[0], 2 - window.padding[1]
        ops.emit(Winograd(error, turned, None, padding, input_error))
        gradient = ops.matmul(ops.constant(change.T), planes.reshape(PLANES, -1))
        return gradient.reshape(*kernels.shape), input_error

    return backward
