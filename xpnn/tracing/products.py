"""Matrix products, and `einsum`, which is made of them."""

import math
import string
from functools import reduce
from typing import Any

import numpy as np

from xpnn.tracing.array import UFUNCS, Traced, emit, implements, lift, widest
from xpnn.tracing.rules import derivative
from xpnn.tracing.tape import refusal
from xpnn.tracing.views import broadcast_to, reshape, transpose


@derivative("dense")
def _(error: Traced, y: Traced, x: Traced, weights: Traced, *bias: Traced) -> Any:
    """y = x @ weights + bias. Every axis of x but the last counts as its rows."""
    rows, errors = x.reshape(-1, x.shape[-1]), error.reshape(-1, error.shape[-1])
    # Laid out as the weights are in memory, so that adding it to their other gradients is no copy.
    by_weights = (errors.T @ rows).T if weights.node.op == "transpose" else rows.T @ errors
    return [error @ weights.T, by_weights, errors.sum(axis=0)][: 2 + len(bias)]


@derivative("batched")
def _(error: Traced, y: Traced, a: Traced, b: Traced) -> Any:
    return [error @ b.mT, a.mT @ error]


def matmul(left: Any, right: Any) -> Traced:
    a, b = lift(left), lift(right)
    for place, operand in enumerate((a, b)):
        if not operand.ndim:
            raise ValueError(f"matmul: Input operand {place} does not have enough dimensions")
    if (depth := b.shape[-min(b.ndim, 2)]) != a.shape[-1]:
        raise ValueError(
            "matmul: Input operand 1 has a mismatch in its core dimension 0, with gufunc signature "
            f"(n?,k),(k,m?)->(n?,m?) (size {depth} is different from {a.shape[-1]}); "
            f"the shapes are {a.shape} and {b.shape}"
        )
    if a.kind == b.kind == "b":
        return matmul(a.astype(int), b) > 0
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0].copy()
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :].copy()
    kind = widest(a.kind, b.kind)
    if b.ndim == 2:
        return emit("dense", [a, b], (*a.shape[:-1], b.shape[1]), kind)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    pair = [broadcast_to(operand, stack + operand.shape[-2:]) for operand in (a, b)]
    return emit("batched", pair, (*stack, a.shape[-2], b.shape[-1]), kind)


UFUNCS["matmul"] = matmul


@implements(np.dot)
def dot(a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    if b.ndim > 2 and a.ndim > 1:
        raise refusal("np.dot of two stacks cannot be traced", "use @ or np.einsum")
    return matmul(a, b) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: Any, b: Any) -> Traced:
    return reshape(a, (-1, 1)) * reshape(b, -1)


Term = tuple[Traced, str]
"""An array, with a letter for each axis."""


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):
        raise refusal("np.einsum with lists of axes cannot be traced", "give it a string")
    arrays = list(map(lift, operands))
    np.einsum(subscripts, *(np.ones((1,) * array.ndim) for array in arrays))  # checks the string
    names, wanted = _spelled_out(subscripts.replace(" ", ""), arrays)
    sizes: dict[str, int] = {}
    for array, letters in zip(arrays, names, strict=True):
        for letter, size in zip(letters, array.shape, strict=True):
            if size > 1 and sizes.setdefault(letter, size) != size:
                shapes = " ".join(str(array.shape) for array in arrays)
                raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
    terms = [_diagonal(_squeezed(term)) for term in zip(arrays, names, strict=True)]

    def joined(first: Term, place: int) -> Term:
        needed = wanted + "".join(letters for _, letters in terms[place + 1 :])
        return _contracted(first, terms[place], needed, sizes)

    array, letters = _summed(reduce(joined, range(1, len(terms)), terms[0]), wanted)
    ordered = transpose(array, [letters.index(letter) for letter in wanted if letter in letters])
    return reshape(ordered, [sizes.get(letter, 1) for letter in wanted]).copy()


def _spelled_out(subscripts: str, arrays: list[Traced]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with others in the place of any dots."""
    given, arrow, wanted = subscripts.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    parts = given.split(",")
    counts = [a.ndim - len(part.replace("...", "")) for a, part in zip(arrays, parts, strict=True)]
    dots = spare[: max(counts)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    names = [p.replace("...", dots[len(dots) - n :]) for p, n in zip(parts, counts, strict=True)]
    return names, wanted.replace("...", dots)


def _squeezed(term: Term) -> Term:
    array, letters = term
    kept = [(size, letter) for size, letter in zip(array.shape, letters, strict=True) if size > 1]
    return reshape(array, [size for size, _ in kept]), "".join(letter for _, letter in kept)


def _diagonal(term: Term) -> Term:
    """Of the axes that have the same letter."""
    array, letters = term
    distinct = "".join(dict.fromkeys(letters))
    if distinct == letters:
        return term
    grid = np.indices([array.shape[letters.index(letter)] for letter in distinct], sparse=True)
    return array[tuple(grid[distinct.index(letter)] for letter in letters)], distinct


def _summed(term: Term, needed: str) -> Term:
    array, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    return array.sum(axes) if axes else array, "".join(c for c in letters if c in needed)


def _contracted(first: Term, second: Term, needed: str, sizes: dict[str, int]) -> Term:
    (a, left), (b, right) = _summed(first, needed + second[1]), _summed(second, needed + first[1])
    stack = "".join(c for c in left if c in right and c in needed)
    depth = "".join(c for c in left if c in right and c not in needed)
    rows = "".join(c for c in left if c not in right)
    cols = "".join(c for c in right if c not in left)

    def arranged(array: Traced, letters: str, down: str, across: str) -> Traced:
        moved = transpose(array, [letters.index(c) for c in stack + down + across])
        sides = (math.prod(sizes[c] for c in group) for group in (down, across))
        return reshape(moved, (*(sizes[c] for c in stack), *sides))

    a, b = arranged(a, left, rows, depth), arranged(b, right, depth, cols)
    letters = stack + rows + cols
    return reshape(a @ b if depth else a * b, [sizes[c] for c in letters]), letters
