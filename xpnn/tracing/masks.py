"""Following padded steps through traced code.

A mask stays with an array for as long as the code keeps its rows and steps apart. Code that mixes
them has to deal with the padding itself, and is refused if it shows no sign of knowing about it.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import Traced, lift
from xpnn.tracing.elementwise import IDENTITIES, identity
from xpnn.tracing.indexing import checked
from xpnn.tracing.tape import Node, Site, Tape, current, refusal
from xpnn.tracing.views import sliced

_CURE = "leave padding out with xpnn.mask_of(x), which is true where a step counts"
_SUMS = {"row_sum", "column_sum", "dense", "batched"}
_VIEWS = {"reshape", "transpose", "slice", *IDENTITIES}
# For each argument, the axis that the primitive sums over or picks along.
_MIXED_AXES = {"dense": (-1, -2), "batched": (-1, -2), "take": (0,), "scatter": (0, 0)}


class _Steps(NamedTuple):
    """Where an array has the rows and the steps of its mask."""

    mask: Node
    strides: Shape
    """How many elements apart its rows and its steps are, if it is read in order."""
    is_zero: bool = False
    """Whether its padded steps hold zeros."""


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def _in_front(mask: Node, shape: Shape, is_zero: bool = False) -> _Steps:
    """As the first two axes. There is nothing to follow in a single row or step."""
    strides = (_stride(shape, axis) if shape[axis] > 1 else 0 for axis in range(2))
    return _Steps(mask, tuple(strides), is_zero)


def _is_in_front(steps: _Steps, shape: Shape) -> bool:
    fits = shape[:2] == steps.mask.shape[:2]
    return fits and steps.strides == _in_front(steps.mask, shape).strides


def _moved(steps: _Steps, node: Node, place: int) -> _Steps | None:
    """From the node's argument at that place to its result, unless it mixes them."""
    old, new = node.args[place].shape, node.shape
    mixed = [axis % len(old) for axis in _MIXED_AXES.get(node.op, ())[place : place + 1]]
    strides = [0, 0]
    for which, (count, stride) in enumerate(zip(steps.mask.shape, steps.strides, strict=False)):
        if not stride:
            continue
        axis = next(axis for axis in range(len(old)) if _stride(old, axis) <= stride)
        inner, rest = divmod(stride, _stride(old, axis))
        target = node.setting.index(axis) if node.op == "transpose" else axis + len(new) - len(old)
        is_whole = not rest and not old[axis] % (inner * count)
        if axis in mixed or not is_whole or target < 0 or new[target] != old[axis]:
            return None
        strides[which] = inner * _stride(new, target)
    return _Steps(steps.mask, tuple(strides), steps.is_zero and node.op in _VIEWS)


class Masks:
    """Of one tape's nodes. Each is worked out from those of its arguments."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._done = tape, 0
        self._steps: dict[Node, _Steps | None] = {}
        self._from_inputs: set[Node] = set()
        self._sums: set[Node] = set()
        """Over steps whose padding is zeros. They are right, until they are made a mean."""
        self._picked: list[Traced] = []
        """The masks of single steps that the code has taken."""
        self.own: set[Node] = set()
        """Masks, and arrays that have just been given one. The user did not write these."""
        self.is_lost = False
        self.is_known = False
        """Whether the code has asked for a mask, or given one."""

    def put(self, node: Node, mask: Node | None, is_zero: bool = False) -> None:
        self._steps[node] = None if mask is None else _in_front(mask, node.shape, is_zero)

    def get(self, node: Node) -> _Steps | None:
        nodes = self._tape.nodes
        with self._tape.in_library():
            while self._done <= node.number:
                one, self._done = nodes[self._done], self._done + 1
                if one.op == "input" or not self._from_inputs.isdisjoint(one.args):
                    self._from_inputs.add(one)
                if one not in self._steps:
                    self._steps[one] = self._follow(one)
        return self._steps[node]

    def _follow(self, node: Node) -> _Steps | None:
        if node.args and node.args[0] in self._sums:
            self.is_lost |= node.op == "divide" and node.args[1] not in self._from_inputs
            self._sums.update([node] if node.op in _VIEWS else [])
        args = node.args[:1] if node.op in ("checked", "block", *IDENTITIES) else node.args
        given = {place: steps for place, arg in enumerate(args) if (steps := self._steps[arg])}
        if not given or node.op in ("block_gradients", "block_mask"):
            return None
        first = next(iter(given.values()))
        if first.mask.shape[1] == 1 and node.shape[:2] != first.mask.shape[:2]:
            return None
        if node.op == "reshape" or node.op in IDENTITIES:
            return first
        if node.op == "block" and node.shape[:2] == args[0].shape[:2]:
            return self._through_block(node, first)
        moved = [steps for place in given if (steps := _moved(given[place], node, place))]
        if len(moved) < len(given) or node.op == "block":
            return self._mixed(node, given)
        masks = list(dict.fromkeys(steps.mask for steps in moved))
        is_shifted = len(masks) > 1 and any(mask.op == "concatenate" for mask in masks)
        if is_shifted or len({(steps.strides, steps.mask.shape) for steps in moved}) > 1:
            return self._lost()
        both: Any = math.prod(map(Traced, masks[1:]), start=Traced(masks[0]))
        return moved[0]._replace(mask=both.node)

    def _through_block(self, node: Node, steps: _Steps) -> _Steps | None:
        """A layer that says nothing of masks works on each step by itself."""
        if _is_in_front(steps, node.args[0].shape):
            return _in_front(steps.mask, node.shape)
        return steps._replace(is_zero=False) if node.shape == node.args[0].shape else self._lost()

    def _lost(self) -> _Steps | None:
        self.is_lost = True
        return None

    def _mixed(self, node: Node, given: dict[int, _Steps]) -> _Steps | None:
        """For a primitive that does not leave the rows and the steps as they are."""
        if node.op in _SUMS and any(steps.is_zero for steps in given.values()):
            self._sums.add(node)
            return None
        if node.op == "take" and node.args[1] in self._from_inputs:  # by each row's own length
            return None
        if not all(_is_in_front(steps, node.args[place].shape) for place, steps in given.items()):
            return self._lost()
        if node.op == "slice":
            mask = sliced(Traced(given[0].mask), (*node.setting[:2], (0, 1, 1)))
            if mask.shape[1] == 1 < given[0].mask.shape[1]:
                self._picked.append(mask)
                return None
            return _in_front(mask.node, node.shape, given[0].is_zero)
        if node.op != "concatenate":
            return self._lost()
        parts: list[Any] = [
            Traced(given[place].mask) if place in given else np.broadcast_to(lift(1.0), shape)
            for place, shape in enumerate((*arg.shape[:2], 1) for arg in node.args)
        ]
        joined: Any = np.concatenate(parts, node.setting)
        return _in_front(joined.node, node.shape)

    def settle(self, results: Iterable[Node], site: Site) -> list[Node]:
        """After a piece of the user's code. Returns checks that every step has to make."""
        results = list(results)
        for node in results:
            self.get(node)
        is_lost, picked, self.is_lost, self._picked = self.is_lost, self._picked, False, []
        if not (is_lost or picked) or self.is_known or self._compares_inputs(results):
            return []
        if is_lost:
            fault = "this code mixes the steps of padded sequences, so their padding would count"
            raise refusal(fault, _CURE, site)
        message = f"{site}: this code takes a step that is padding in some rows; {_CURE}"
        return [checked(mask, 1, 2, ValueError, message).node for mask in picked]

    def _compares_inputs(self, results: list[Node]) -> bool:
        """As `tokens != 0` does, or `steps < lengths`: such code makes a mask of its own."""
        needed = set(results)
        for node in reversed(self._tape.nodes):
            if node in needed and node not in self.own:
                if node.kind == "b" and node in self._from_inputs and not self._steps[node]:
                    return True
                needed.update(node.args[:1] if node.op == "checked" else node.args)
        return False


def _masks() -> Masks:
    tape = current()
    tape.masks = tape.masks or Masks(tape)
    return tape.masks


def _marked(x: Traced, mark: object) -> Traced:
    result = identity("same", x, mark=mark)
    _masks().own.add(result.node)
    return result


def as_mask(counts: Traced) -> Traced:
    """With a last axis of one, from an array that is not zero where a step counts."""
    with current().in_library():
        mask = (counts if counts.kind == "b" else counts != 0).astype(float)
    return _marked(mask.reshape(*counts.shape, 1), "mask")


def attached(x: Traced, mask: Traced, is_zero: bool = False) -> Traced:
    """The same values, with this mask. `is_zero` says that its padded steps hold zeros."""
    result = _marked(x, ("masked", mask.node.number))
    _masks().put(result.node, mask.node, is_zero)
    return result


def detached(x: Traced) -> Traced:
    """The same values with no mask, for a built-in layer that has dealt with it."""
    result = identity("same", x, mark="unmasked")
    _masks().put(result.node, None)
    return result


def by_hand(x: Traced, counts: Any) -> Traced:
    _masks().is_known = True
    return attached(x, as_mask(lift(counts)))


def of(x: Traced) -> Traced | None:
    """The mask of these sequences, (n, length, 1), for a layer that will honour it."""
    masks = current().masks
    if masks is None or (steps := masks.get(x.node)) is None:
        return None
    if _is_in_front(steps, x.shape):
        return Traced(steps.mask)
    masks.is_lost = True
    return None


def asked_for(x: Traced) -> Any:
    """For the user's code, as (n, length)."""
    _masks().is_known = True
    steps = _masks().get(x.node)
    if steps is None:
        return np.ones(x.shape[:2], bool)
    return Traced(steps.mask).reshape(steps.mask.shape[:2]).astype(bool)
