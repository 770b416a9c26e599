"""Newton-Schulz iterations, which bring all of a matrix's singular values near to one."""

import math
from collections.abc import Sequence

import numpy as np

from xpnn.backend.arrays import Shape
from xpnn.backend.operations import Matmul
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn_kernels.formulas import arithmetic, muon, updates

# Each step on the Gram matrix alone multiplies its rounding errors by about 12, so after this many
# it is formed again. They then stay well below those of the bfloat16 that PyTorch iterates in.
_MOST_ON_GRAM = 5


def _runs(shape: Shape, steps: int, is_exact: bool) -> list[int]:
    """How many steps to take on each Gram matrix before going back to the matrix itself.

    A step on the Gram matrix trades two products with the long side for three of the short one.
    """
    short, long = sorted(shape[-2:])
    most = _MOST_ON_GRAM if is_exact and 2 * long > 3 * short else 1
    return [min(most, steps - done) for done in range(0, steps, most)]


def cost(shape: Shape, steps: int, is_exact: bool) -> int:
    """In multiply-adds."""
    short, long = sorted(shape[-2:])
    each = sum(2 * long + (4 * run - 3) * short for run in _runs(shape, steps, is_exact))
    return math.prod(shape[:-2]) * short * short * each


def _product(ops: Ops, a: Value, b: Value) -> Value:
    if a.ndim > 2:
        return ops.batched_matmul(a, b)
    out = ops.empty((a.shape[0], b.shape[1]))
    ops.emit(Matmul(a, b, None, out, ops.may_round))
    return out


def _normalised(ops: Ops, x: Value, eps: Value) -> Value:
    count = math.prod(x.shape[:-2])
    sums = ops.map(updates.sum_of_squares, x).reshape(count, -1)
    factors = ops.map(muon.inverse_norm, sums, per_row=[eps])
    rows = x if x.ndim == 2 else x.reshape(count, -1)
    return ops.map(arithmetic.multiply, rows, per_row=[factors]).reshape(*x.shape)


def orthogonalise(
    ops: Ops, x: Value, steps: int, coefficients: Sequence[Value], eps: Value, is_exact: bool
) -> Value:
    """Of a matrix, or a stack of them. `is_exact` says that products keep all their digits.

    A step is `x = x @ (a + b G + c G @ G)`, where `G = x.T @ x`; for a wide `x`, its mirror image.
    """
    x = _normalised(ops, x, eps)
    is_tall, short = x.shape[-2] >= x.shape[-1], min(x.shape[-2:])
    identity = ops.constant(np.broadcast_to(np.eye(short), (*x.shape[:-2], short, short)))

    def factor(gram: Value) -> Value:
        square = _product(ops, gram, gram)
        return ops.map(muon.quadratic, square, gram, identity, per_row=coefficients)

    for run in _runs(x.shape, steps, is_exact):
        flipped = x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        gram = _product(ops, flipped, x) if is_tall else _product(ops, x, flipped)
        total = last = factor(gram)
        for _ in range(run - 1):
            gram = _product(ops, last, _product(ops, gram, last))
            last = factor(gram)
            total = _product(ops, total, last) if is_tall else _product(ops, last, total)
        x = _product(ops, x, total) if is_tall else _product(ops, total, x)
    return x
