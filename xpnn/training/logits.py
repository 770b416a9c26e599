"""The logits behind a traced output, if that is probabilities."""

from typing import Any

import numpy as np

from xpnn.tracing.array import Traced
from xpnn.tracing.elementwise import ELEMENTWISE, IDENTITIES
from xpnn.tracing.reductions import ROW_REDUCTIONS
from xpnn.tracing.tape import Node, current
from xpnn.training.probing import could_be_probabilities

_TRIALS = 8


def logits_of(output: Traced, name: str, declared: bool | None) -> Any:
    """`name` is "softmax" or "sigmoid". None if the output is logits already."""
    node = output.node
    while node.op == "reshape" and (name == "sigmoid" or node.args[0].shape[-1] == node.shape[-1]):
        node = node.args[0]
    if declared is False or not (declared or node.op == name or _is_bounded(output.node, name)):
        return None
    if node.op == name:
        return Traced(node.args[-1]).reshape(output.shape)
    tape = current()
    limits = np.finfo(tape.dtype)
    with tape.in_library():
        logits = np.log(np.maximum(output, float(limits.tiny / limits.eps)))
        if name == "softmax":
            return logits
        return logits - np.log(np.maximum(1 - output, float(limits.epsneg / 2)))


def _is_bounded(output: Node, name: str) -> bool:
    """Whether its last elementwise steps give probabilities, whatever comes into them."""
    random, found = np.random.default_rng(0), []
    with np.errstate(all="ignore"):
        for size in np.geomspace(0.1, 30, _TRIALS):
            rows = _tried(output, size, random, {}).reshape(-1, output.shape[-1])
            rows = rows[np.isfinite(rows).all(axis=1)]
            if len(rows) and not could_be_probabilities(rows, name):
                return False
            found += [rows] * bool(len(rows))
    return any(rows.any() for rows in found)


def _tried(
    node: Node, size: float, random: np.random.Generator, known: dict[Node, np.ndarray]
) -> np.ndarray:
    if node not in known:
        is_step = node.op in ELEMENTWISE or node.op in ROW_REDUCTIONS or node.op in IDENTITIES
        args = [_tried(arg, size, random, known) for arg in node.args] if is_step else []
        if node.op in ("reshape", "broadcast"):
            value = _tried(node.args[0], size, random, known)
            is_reshape = node.op == "reshape"
            value = value.reshape(node.shape) if is_reshape else np.broadcast_to(value, node.shape)
        elif node.op in IDENTITIES:
            value = args[0]
        elif node.op in ROW_REDUCTIONS:
            value = ROW_REDUCTIONS[node.op](args[0], axis=-1, keepdims=True)
        elif node.op in ELEMENTWISE:
            value = ELEMENTWISE[node.op].formula(*args)
        elif node.op in ("constant", "literal"):
            value = current().constants.get(node, node.setting)
        else:
            value = random.normal(0, size, node.shape)
        known[node] = np.asarray(value, np.float64)
    return known[node]
