"""Views of a recorded tensor that fit what the kernels take."""

import math
from dataclasses import replace

from xpnn.backend.arrays import Shape
from xpnn.backend.ops import Ops
from xpnn.backend.tensor import Tensor


def viewed(tensor: Tensor, shape: Shape) -> Tensor | None:
    """In another shape, if its strides allow that with no copy."""
    runs: list[list[int]] = []  # of evenly spaced elements: how many, and how far apart
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    strides, step = [], 1
    for size in reversed(shape):
        if size > 1:
            count, step = runs.pop()
            if count % size:
                return None
            runs += [[count // size, step * size]] * (count > size)
        strides.append(step)
        step *= size
    return replace(tensor, shape=tuple(shape), strides=tuple(strides[::-1]))


def _lines(tensor: Tensor, axis: int) -> bool:
    """Whether its matrices are contiguous along that axis, -1 or -2, and no two lines overlap."""
    shape, strides, other = tensor.shape, tensor.strides, -3 - axis
    return (shape[axis] == 1 or strides[axis] == 1) and (
        shape[other] == 1 or strides[other] >= shape[axis]
    )


def copied(ops: Ops, tensor: Tensor, shape: Shape) -> Tensor:
    return ops.contiguous(tensor).reshape(*shape)


def reshaped(ops: Ops, tensor: Tensor, shape: Shape) -> Tensor:
    return viewed(tensor, shape) or copied(ops, tensor, shape)


def as_rows(ops: Ops, tensor: Tensor, shape: Shape) -> Tensor:
    """A matrix with contiguous rows."""
    view = viewed(tensor, shape)
    return view if view and _lines(view, -1) else copied(ops, tensor, shape)


def for_product(ops: Ops, tensor: Tensor, shape: Shape) -> Tensor:
    """A matrix or a stack of them, contiguous along one of its sides."""
    view = viewed(tensor, shape)
    if view and (
        view.is_contiguous or (min(shape[-2:]) > 1 and (_lines(view, -1) or _lines(view, -2)))
    ):
        return view
    if view and view.ndim > 2 and view[0, 0].is_contiguous:
        return view
    return copied(ops, tensor, shape)


def as_operand(tensor: Tensor, shape: Shape, cut: int) -> Tensor | None:
    """For a formula over `shape` whose rows are the axes before `cut`. None if it needs a copy.

    `tensor` has as many axes as `shape`. Along the rows or the columns it may have just one value.
    """
    sides = []
    for part in (slice(cut), slice(cut, None)):
        sides.append(math.prod(tensor.shape[part]))
        if sides[-1] > 1 and tensor.shape[part] != shape[part]:
            return None
    view = viewed(tensor, tuple(sides))
    return view if view and _lines(view, -1) else None
