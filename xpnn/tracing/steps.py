"""Following the rows and the steps of sequences through a trace's primitives."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xpnn.backend.arrays import Shape
from xpnn.tracing.elementwise import ELEMENTWISE, IDENTITIES
from xpnn.tracing.tape import Node, Tape

VIEWS = {"reshape", "transpose", "slice", *IDENTITIES}
# For each argument, the axis that the primitive sums over or picks along.
_MIXED_AXES = {"dense": (-1, -2), "batched": (-1, -2), "take": (0,), "scatter": (0, 0)}


class Steps(NamedTuple):
    """Where an array has the rows and the steps of its mask."""

    mask: Node
    """Or any array of (n, length, ...) that stands for them."""
    strides: Shape
    """How many elements apart its rows and its steps are, if it is read in order."""
    is_zero: bool = False
    """Whether its padded steps hold zeros."""


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def _axis_of(shape: Shape, stride: int) -> int:
    return next(axis for axis in range(len(shape)) if _stride(shape, axis) <= stride)


def in_front(mask: Node, shape: Shape, is_zero: bool = False) -> Steps:
    """As the first two axes. There is nothing to follow in a single row or step."""
    strides = (_stride(shape, axis) if shape[axis] > 1 else 0 for axis in range(2))
    return Steps(mask, tuple(strides), is_zero)


def is_in_front(steps: Steps, shape: Shape) -> bool:
    fits = shape[:2] == steps.mask.shape[:2]
    return fits and steps.strides == in_front(steps.mask, shape).strides


def moved_by(steps: Steps, node: Node, place: int) -> Steps | None:
    """From the node's argument at that place to its result, unless it mixes them."""
    old, new = node.args[place].shape, node.shape
    mixed = [axis % len(old) for axis in _MIXED_AXES.get(node.op, ())[place : place + 1]]
    strides = [0, 0]
    for which, (count, stride) in enumerate(zip(steps.mask.shape, steps.strides, strict=False)):
        if not stride:
            continue
        axis = _axis_of(old, stride)
        inner, rest = divmod(stride, _stride(old, axis))
        target = node.setting.index(axis) if node.op == "transpose" else axis + len(new) - len(old)
        is_whole = not rest and not old[axis] % (inner * count)
        if axis in mixed or not is_whole or target < 0 or new[target] != old[axis]:
            return None
        strides[which] = inner * _stride(new, target)
    return Steps(steps.mask, tuple(strides), steps.is_zero and node.op in VIEWS)


def needs_whole_sequences(tape: Tape, inputs: Sequence[Node], outputs: Iterable[Node]) -> bool:
    """Whether array code makes a step depend on its place in the inputs, or on other steps.

    Built-in layers answer for themselves, and taking just the last step is harmless.
    """
    needed = set(outputs)
    for node in reversed(tape.nodes):
        if node in needed:
            needed.update(data_of(node))
    x, uneven = inputs[0], set[Node]()
    found = {one: Steps(x, (0, _stride(one.shape, 1))) for one in inputs}
    for node in sorted(needed - {*inputs}, key=lambda node: node.number):
        given = {place: found[arg] for place, arg in enumerate(data_of(node)) if arg in found}
        if not given:
            values = tape.constants.get(node)
            is_varied = node.op == "parameter" or (values is not None and np.ptp(values) > 0)
            uneven.update([node] if is_varied or not uneven.isdisjoint(node.args) else [])
        elif node.op == "reshape" or node.op in IDENTITIES:
            found[node] = given[0]
        elif node.op == "call":  # Python, which is tried on numbers instead
            continue
        elif node.op in ("block", "block_mask"):
            if 1 in given:  # as a context, all of whose steps are attended to
                return True
            if node.shape[:2] == x.shape[:2] == node.args[0].shape[:2]:
                found[node] = given[0]._replace(strides=(0, _stride(node.shape, 1)))
            elif node.shape == node.args[0].shape:
                found[node] = given[0]
        elif not (node.op == "slice" and _takes_last_step(node, given[0])):
            steps, *others = (moved_by(steps, node, place) for place, steps in given.items())
            if steps is None or any(other != steps for other in others):
                return True
            axis = _axis_of(node.shape, steps.strides[1]) - len(node.shape)
            sizes = (arg.shape[axis] for arg in uneven & {*node.args} if len(arg.shape) >= -axis)
            if node.op in ELEMENTWISE and max(sizes, default=1) > 1:
                return True
            found[node] = steps
    return False


def data_of(node: Node) -> tuple[Node, ...]:
    """The arguments whose values it passes on."""
    if node.op == "block":
        return node.args[: 1 + node.setting.takes_context]
    return node.args[:1] if node.op in ("checked", *IDENTITIES) else node.args


def _takes_last_step(node: Node, steps: Steps) -> bool:
    axis, length = _axis_of(node.args[0].shape, steps.strides[1]), steps.mask.shape[1]
    return node.args[0].shape[axis] == length and node.setting[axis][0] == length - 1
