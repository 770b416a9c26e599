"""Reverse-mode differentiation of what is on the tape. It adds to the tape, so gradients nest."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import Traced
from xpnn.tracing.rules import RULES
from xpnn.tracing.tape import Node, current

# A value's gradients are added up when the last has come, so that threads wait once for all of
# them. More than this many are not kept in memory.
_MOST_WAITING = 4


def backpropagate(
    output: Traced, error: Traced, sources: Sequence[Node], is_outermost: bool = False
) -> dict[Node, Traced]:
    """The gradient of each source that the output depends on, given the output's own.

    Each `grad` traces its function anew. The outermost gradient goes back once through all copies.
    """
    tape = current()
    first = min((source.number for source in sources), default=len(tape.nodes))
    between = tape.nodes[first : output.node.number + 1]
    varies = set(sources)
    for node in between:
        if node.kind == "f" and node.op in RULES and not varies.isdisjoint(node.args):
            varies.add(node)
    original = _originals(tape.nodes) if is_outermost else {}
    errors: dict[Node, list[Traced]] = defaultdict(list)
    errors[original.get(output.node, output.node)].append(error)
    with tape.in_library():
        for node in reversed(between):
            if node not in errors or node not in varies or node in sources:
                continue
            # The terms of a transpose are better added as the original lies.
            own = errors[node] if node.op == "transpose" else [reduce(add, errors[node])]
            for error in own:
                gradients = RULES[node.op](error, Traced(node), *map(Traced, node.args))
                for arg, gradient in zip(node.args, gradients, strict=True):
                    if gradient is not None and arg in varies:
                        _add_term(errors[original.get(arg, arg)], _summed_to(gradient, arg.shape))
        return {source: reduce(add, errors[source]) for source in sources if source in errors}


def _add_term(terms: list[Traced], term: Traced) -> None:
    terms.append(term)
    if len(terms) > _MOST_WAITING:
        terms[:] = [reduce(add, terms)]


def _originals(nodes: Sequence[Node]) -> dict[Node, Node]:
    """For each node, the first that differs from it only in which `grad`'s variable it reads."""
    original: dict[Node, Node] = {}
    known: dict[Any, Node] = {}
    for node in nodes:
        args = tuple(original[arg] for arg in node.args)
        key = node.op, args, node.setting, node.shape, node.kind
        original[node] = args[0] if node.op == "same" else known.setdefault(key, node)
    return original


def _summed_to(gradient: Traced, shape: Shape) -> Traced:
    """The reverse of broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return gradient.sum(axes, keepdims=True).reshape(shape)
