"""What a prediction needs of a trace, as a plain list that can be compared with another."""

import math
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from xpnn.io.onnx.layers import can_export
from xpnn.layers.augmentation import RandomCrop, RandomFlip
from xpnn.layers.base import BaseLayer
from xpnn.layers.dropout import Dropout
from xpnn.tracing.elementwise import ELEMENTWISE, IDENTITIES
from xpnn.tracing.steps import data_of
from xpnn.tracing.tape import Node, Site, Tape

_ROUNDINGS = 4
# With as many elements out as in, these give their first argument's, in its order.
_KEEP_ORDER = {"reshape", "broadcast", "slice", "embed", "row_sum", "row_max", "column_sum"}


class Step(NamedTuple):
    op: str
    args: tuple[int, ...]
    """Places in the list."""
    kind: str
    setting: Any
    shape: Any
    numbers: Any = None
    """A constant's values, or a window. Only these and the shape may depend on the rows."""
    site: Site | None = None


class Listing(NamedTuple):
    steps: list[Step]
    outputs: list[int]


def require_exportable(layer: BaseLayer) -> None:
    if not can_export(layer):
        raise TypeError(
            f"cannot export {layer!r}: it is your own code, and is not traced, so ONNX has no form "
            "for it. Write only a layer's forward, or an activation with no derivative; net.save "
            "keeps any layer"
        )


def listed(tape: Tape, inputs: list[Node], outputs: list[Node]) -> Listing:
    # The trace cuts its inputs from one matrix, and joins a reshape with the one before it.
    starts = {n.args[0] if n.op == "reshape" else n: place for place, n in enumerate(inputs)}
    needed, found = set(outputs), dict[Node, tuple[Step | None, tuple[Node, ...]]]()
    for node in reversed(tape.nodes):
        if node in needed:
            step = Step(node.op, (), node.kind, node.setting, np.array(node.shape, np.int64))
            if node in starts:
                found[node] = step._replace(op="input", setting=starts[node]), ()
            else:
                found[node] = _described(tape, node, step)
            needed.update(found[node][1])
    steps, places = list[Step](), dict[Node, int]()
    for node, (described, args) in reversed(found.items()):
        if described is None:
            places[node] = places[args[0]]
        else:
            places[node] = len(steps)
            steps.append(described._replace(args=tuple(places[arg] for arg in args)))
    return Listing(steps, [places[node] for node in outputs])


def _described(tape: Tape, node: Node, step: Step) -> tuple[Step | None, tuple[Node, ...]]:
    """Its step, or None if it changes nothing, and the nodes that it reads."""
    bare, first = step._replace(setting=None), node.args[:1]
    if node.op in ("constant", "literal"):
        dtype = tape.dtype if node.kind == "f" else np.int64
        values = np.asarray(tape.constants.get(node, node.setting), dtype)
        return bare._replace(op="constant", numbers=values, site=tape.sites.get(node)), ()
    if node.op == "parameter":
        return step._replace(setting=node.setting[0]), ()
    if node.op in ("slice", "embed"):
        return bare._replace(numbers=np.array(node.setting, np.int64)), first
    if node.op == "softmax":
        return bare, node.args[1:]
    if node.op in IDENTITIES:
        return (None if node.kind == first[0].kind else bare._replace(op="cast")), first
    if node.op == "block":
        require_exportable(layer := node.setting.layer)
        if isinstance(layer, Dropout) and id(layer) not in tape.owned:  # which is in its own mode
            return step._replace(op="dropout", setting=layer.rate), first
        is_on = id(layer) not in tape.owned and vars(layer).get("training")
        if isinstance(layer, RandomCrop | RandomFlip) and is_on:
            raise TypeError(f"cannot export {layer!r} while it draws at random; set training=False")
        step = step._replace(op="attend" if node.setting.takes_context else "block", setting=layer)
        return step, data_of(node) + node.args[-1:] * node.setting.takes_mask
    if node.op == "block_gradients":
        require_exportable(node.setting.layer)
        raise TypeError(
            f"cannot export xpnn.grad through {node.setting.name}; take it only through dense "
            "layers, activations, LayerNorm and array code"
        )
    return (bare if node.op == "checked" else step), node.args


def is_close(guess: Any, actual: Any) -> bool:
    """Whole numbers must be equal."""
    if actual is None or np.shape(guess) != actual.shape:
        return guess is actual
    limit = _ROUNDINGS * np.finfo(actual.dtype).eps if actual.dtype.kind == "f" else 0
    return np.allclose(guess, actual, rtol=limit, atol=0, equal_nan=True)


def difference(guess: Listing, actual: Listing) -> Step | None:
    """A step of `actual` at which the two part ways, or None if they compute the same.

    The tracer drops a step that happens to do nothing, such as a sum over one row, and merges two
    that happen to be equal. So they are compared as formulas, and not place by place.
    """
    waiting, seen = list(zip(guess.outputs, actual.outputs, strict=True)), set()
    while waiting:
        places = tuple(map(_source, (guess, actual), waiting.pop()))
        if places not in seen:
            seen.add(places)
            ours, theirs = guess.steps[places[0]], actual.steps[places[1]]
            is_alike = _form(guess, ours) == _form(actual, theirs)
            if not (is_alike and is_close(ours.numbers, theirs.numbers)):
                return theirs
            waiting += zip(ours.args, theirs.args, strict=True)
    return None


def _source(listing: Listing, place: int) -> int:
    """The first step that has the same elements in the same order."""
    while (step := listing.steps[place]).args:
        before = listing.steps[step.args[0]].shape
        keeps_order = step.op in _KEEP_ORDER
        if step.op == "transpose":
            moved = [axis for axis in step.setting if before[axis] > 1]
            keeps_order = moved == sorted(moved)
        if not keeps_order or math.prod(before) != math.prod(step.shape):
            break
        place = step.args[0]
    return place


def _form(listing: Listing, step: Step) -> tuple[Any, ...]:
    shapes = [one.shape.tolist() for one in (step, *(listing.steps[arg] for arg in step.args))]
    if step.op in ELEMENTWISE:  # for which leading axes of length one make no difference
        shapes = [list(dropwhile(lambda size: size == 1, shape)) for shape in shapes]
    if step.op == "block":  # one with no weights may be made anew in each call of `forward`
        return step.op, id(step.setting) if step.setting._parameters else repr(step.setting), shapes
    return step.op, step.setting, shapes
