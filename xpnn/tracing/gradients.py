"""Reverse-mode differentiation of what is on the tape. It adds to the tape, so gradients nest."""

from collections.abc import Sequence

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import Traced
from xpnn.tracing.rules import RULES
from xpnn.tracing.tape import Node, current


def backpropagate(output: Traced, error: Traced, sources: Sequence[Node]) -> dict[Node, Traced]:
    """The gradient of each source that the output depends on, given the output's own."""
    tape = current()
    first = min((source.number for source in sources), default=len(tape.nodes))
    between = tape.nodes[first : output.node.number + 1]
    varies = set(sources)
    for node in between:
        if node.kind == "f" and node.op in RULES and not varies.isdisjoint(node.args):
            varies.add(node)
    errors: dict[Node, Traced] = {output.node: error}
    with tape.in_library():
        for node in reversed(between):
            if node not in errors or node not in varies or node in sources:
                continue
            gradients = RULES[node.op](errors[node], Traced(node), *map(Traced, node.args))
            for arg, gradient in zip(node.args, gradients, strict=True):
                if gradient is not None and arg in varies:
                    gradient = _summed_to(gradient, arg.shape)
                    errors[arg] = errors[arg] + gradient if arg in errors else gradient
    return {source: errors[source] for source in sources if source in errors}


def _summed_to(gradient: Traced, shape: Shape) -> Traced:
    """The reverse of broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return gradient.sum(axes, keepdims=True).reshape(shape)
