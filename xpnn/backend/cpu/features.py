"""Sharing a wide first layer among threads by its input features.

Split by rows of the batch, every thread would read all the weights, half of them just written by
another core. Split by features, a thread gathers, multiplies and updates only its own rows of the
weights, and just the layer's narrow output crosses between cores. Its columns of the batch get
memory of their own, since a core's prefetcher would otherwise keep taking its neighbour's.
"""

from dataclasses import replace
from typing import NamedTuple

from xpnn.backend.cpu.maps import window
from xpnn.backend.fusion import FusedMatmul, product_of, readers_of
from xpnn.backend.operations import Gather, Map, Matmul, Operation
from xpnn.backend.tensor import Tensor

_LEAST_WEIGHTS = 16384
_LEAST_FEATURES_EACH = 64
_ALL = slice(None)


class FirstLayer(NamedTuple):
    """Everything that touches a step's input."""

    preparation: list[Gather | Map]
    forward: Matmul | FusedMatmul
    gradient: Matmul | FusedMatmul
    is_sparse: bool


def find_first_layer(operations: list[Operation], parts: int) -> FirstLayer | None:
    """Where it is worth splitting by features."""
    gather = operations[0]
    if parts == 1 or not isinstance(gather, Gather):
        return None
    preparation: list[Gather | Map] = [gather]
    while True:
        (x,) = preparation[-1].writes
        match readers_of(x, operations):
            case [Map(outputs=[_]) as op] if op.trace.is_elementwise and op.shape == x.shape:
                preparation.append(op)
            case [Matmul() | FusedMatmul() as forward, Matmul() | FusedMatmul() as gradient]:
                break
            case _:
                return None
    product, (rows, depth) = product_of(forward), x.shape
    is_worth_it = (
        (product.a, product_of(gradient).a) == (x, x.T)
        and sum(value.buffer is x.buffer for value in forward.reads + gradient.reads) == 2
        and depth >= max(rows, 2 * product.out.shape[1], _LEAST_FEATURES_EACH * parts)
        and product.b.size >= _LEAST_WEIGHTS
    )
    layer = FirstLayer(preparation, forward, gradient, gather.source.is_sparse)
    return layer if is_worth_it else None


def _narrowed(op: Map, rows: slice, cols: slice, own: dict[Tensor, Tensor]) -> Map:
    def part(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(own.get(tensor) or window(tensor, rows, cols) for tensor in tensors)

    return Map(op.formula, part(op.inputs), part(op.per_row), part(op.outputs))


def part_of(
    layer: FirstLayer, features: slice, slabs: list[Tensor], partial: Tensor
) -> dict[Operation, Operation]:
    """For each of the layer's operations, what a thread does in its place.

    `slabs` take its columns of each stage of preparation, and `partial` its part of the product.
    """
    own = {op.writes[0]: slab for op, slab in zip(layer.preparation, slabs, strict=True)}
    task: dict[Operation, Operation] = {
        op: replace(op, out=own[op.out])
        if isinstance(op, Gather)
        else _narrowed(op, _ALL, features, own)
        for op in layer.preparation
    }
    forward, gradient, x = product_of(layer.forward), product_of(layer.gradient), slabs[-1]
    bias = None if features.start else forward.bias
    task[layer.forward] = replace(forward, a=x, b=forward.b[features], bias=bias, out=partial)
    product = task[layer.gradient] = replace(gradient, a=x.T, out=gradient.out[features])
    if isinstance(layer.gradient, FusedMatmul):
        epilogue = _narrowed(layer.gradient.epilogue, features, _ALL, {})
        task[layer.gradient] = replace(layer.gradient, product=product, epilogue=epilogue)
    return task
