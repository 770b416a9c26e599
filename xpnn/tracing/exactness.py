"""The inputs from which an index is worked out. A large one would have been rounded first."""

from xpnn.tracing.elementwise import ELEMENTWISE
from xpnn.tracing.tape import Node

_ARITHMETIC = {"add", "subtract", "multiply", "divide"}
_KEEP_WHOLE_NUMBERS = {"reshape", "slice", "transpose", "broadcast", "stop", "same", "trunc"}


def _is_input(node: Node) -> bool:
    while node.op in _KEEP_WHOLE_NUMBERS:
        node = node.args[0]
    return node.op == "input"


def inputs_in_arithmetic(index: Node) -> list[Node]:
    """Such as x in `x % 1000`, where the result is in range whether or not x was exact."""
    found: dict[Node, None] = {}
    chain, seen = [index], {index}
    for node in chain:  # which grows
        if node.kind == "b" or not (node.op in ELEMENTWISE or node.op in _KEEP_WHOLE_NUMBERS):
            continue
        for arg in node.args:
            if node.op in _ARITHMETIC and _is_input(arg):
                found[arg] = None
            elif arg not in seen:
                seen.add(arg)
                chain.append(arg)
    return list(found)
