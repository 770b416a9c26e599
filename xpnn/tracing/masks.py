"""Following padded steps through traced code.

A mask stays with an array for as long as the code keeps its rows and steps apart. Code that mixes
them has to deal with the padding itself, and is refused if it shows no sign of knowing about it.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpnn.tracing.array import Traced, lift
from xpnn.tracing.elementwise import IDENTITIES, identity
from xpnn.tracing.indexing import checked
from xpnn.tracing.steps import VIEWS, Steps, data_of, in_front, is_in_front, moved_by
from xpnn.tracing.tape import Node, Site, Tape, current, refusal
from xpnn.tracing.views import sliced

_CURE = "leave padding out with xpnn.mask_of(x), which is true where a step counts"
_SUMS = {"row_sum", "column_sum", "dense", "batched"}


class Masks:
    """Of one tape's nodes. Each is worked out from those of its arguments."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._done = tape, 0
        self._steps: dict[Node, Steps | None] = {}
        self._from_inputs: set[Node] = set()
        self._sums: set[Node] = set()
        """Over steps whose padding is zeros. They are right, until they are made a mean."""
        self._picked: list[Traced] = []
        """The masks of single steps that the code has taken."""
        self.own: set[Node] = set()
        """Masks, and arrays that have just been given one. The user did not write these."""
        self.is_lost = False
        self.is_known = False
        """Whether this piece of code has asked for a mask, or given one."""

    def put(self, node: Node, mask: Node | None, is_zero: bool = False) -> None:
        self._steps[node] = None if mask is None else in_front(mask, node.shape, is_zero)

    def get(self, node: Node) -> Steps | None:
        nodes = self._tape.nodes
        with self._tape.in_library():
            while self._done <= node.number:
                one, self._done = nodes[self._done], self._done + 1
                if one.op == "input" or not self._from_inputs.isdisjoint(one.args):
                    self._from_inputs.add(one)
                if one not in self._steps:
                    self._steps[one] = self._follow(one)
        return self._steps[node]

    def _follow(self, node: Node) -> Steps | None:
        if node.args and node.args[0] in self._sums:
            self.is_lost |= node.op == "divide" and node.args[1] not in self._from_inputs
            self._sums.update([node] if node.op in VIEWS else [])
        args = data_of(node)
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
        moved = [steps for place in given if (steps := moved_by(given[place], node, place))]
        if len(moved) < len(given) or node.op == "block":
            return self._mixed(node, given)
        masks = list(dict.fromkeys(steps.mask for steps in moved))
        is_shifted = len(masks) > 1 and any(mask.op == "concatenate" for mask in masks)
        if is_shifted or len({(steps.strides, steps.mask.shape) for steps in moved}) > 1:
            return self._lost()
        both: Any = math.prod(map(Traced, masks[1:]), start=Traced(masks[0]))
        return moved[0]._replace(mask=both.node)

    def _through_block(self, node: Node, steps: Steps) -> Steps | None:
        """A layer that says nothing of masks works on each step by itself."""
        if is_in_front(steps, node.args[0].shape):
            return in_front(steps.mask, node.shape)
        return steps._replace(is_zero=False) if node.shape == node.args[0].shape else self._lost()

    def _lost(self) -> Steps | None:
        self.is_lost = True
        return None

    def _mixed(self, node: Node, given: dict[int, Steps]) -> Steps | None:
        """For a primitive that does not leave the rows and the steps as they are."""
        if node.op in _SUMS and any(steps.is_zero for steps in given.values()):
            self._sums.add(node)
            return None
        if node.op == "take" and node.args[1] in self._from_inputs:  # by each row's own length
            return None
        if not all(is_in_front(steps, node.args[place].shape) for place, steps in given.items()):
            return self._lost()
        if node.op == "slice":
            mask = sliced(Traced(given[0].mask), (*node.setting[:2], (0, 1, 1)))
            if mask.shape[1] == 1 < given[0].mask.shape[1]:
                self._picked.append(mask)
                return None
            return in_front(mask.node, node.shape, given[0].is_zero)
        if node.op != "concatenate":
            return self._lost()
        parts: list[Any] = [
            Traced(given[place].mask) if place in given else np.broadcast_to(lift(1.0), shape)
            for place, shape in enumerate((*arg.shape[:2], 1) for arg in node.args)
        ]
        joined: Any = np.concatenate(parts, node.setting)
        return in_front(joined.node, node.shape)

    def settle(self, results: Iterable[Node], site: Site) -> list[Node]:
        """After a piece of the user's code. Returns checks that every step has to make."""
        results = list(results)
        for node in results:
            self.get(node)
        is_lost, picked, self.is_lost, self._picked = self.is_lost, self._picked, False, []
        is_known, self.is_known = self.is_known, False
        if not (is_lost or picked) or is_known or self._compares_inputs(results):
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
    if is_in_front(steps, x.shape):
        return Traced(steps.mask)
    masks.is_lost = True
    return None


def is_unheeded(x: Traced) -> bool:
    """Whether these are padded sequences, whose mask the code has not asked for."""
    masks = current().masks
    steps = None if masks is None or masks.is_known else masks.get(x.node)
    return steps is not None and is_in_front(steps, x.shape)


def asked_for(x: Traced) -> Any:
    """For the user's code, as (n, length)."""
    _masks().is_known = True
    steps = _masks().get(x.node)
    if steps is None:
        return np.ones(x.shape[:2], bool)
    return Traced(steps.mask).reshape(steps.mask.shape[:2]).astype(bool)
