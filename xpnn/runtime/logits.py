"""The logits behind a traced output, if that is probabilities."""

from typing import Any

import numpy as np

from xpnn.activations import FUNCTIONS
from xpnn.backend.arrays import Array, to_host
from xpnn.backend.devices import array_module
from xpnn.layers.base import BaseLayer
from xpnn.runtime.probing import Probe, could_be_probabilities
from xpnn.tracing.array import Traced
from xpnn.tracing.evaluation import evaluate
from xpnn.tracing.indexing import checked
from xpnn.tracing.tape import Node, Tape, current, recording, refusal

_TRIALS = 6


def logits_of(output: Traced, name: str, last: BaseLayer) -> Any:
    """`name` is "softmax" or "sigmoid". None if the last layer's output is logits already."""
    node, declared = output.node, last.gives_probabilities
    while node.op == "reshape" and (name == "sigmoid" or node.args[0].shape[-1] == node.shape[-1]):
        node = node.args[0]
    if declared is False:
        return None
    if node.op == name:
        return Traced(node.args[-1]).reshape(output.shape)
    if not _is_bounded(output.node, name):
        if not declared:
            return None
        is_wrong = (output < 0) | (output > 1)
        if name == "softmax":
            is_wrong = is_wrong | (abs(output.sum(axis=-1, keepdims=True) - 1) > 0.01)
        fault = f"{last!r} has gives_probabilities set, but its output is not what a {name} gives"
        output = output + checked(is_wrong.astype(int), 0, 1, ValueError, fault)
    tape = current()
    limits = np.finfo(tape.dtype)
    with tape.in_library():
        logits = np.log(np.maximum(output, float(limits.tiny / limits.eps)))
        if name == "softmax":
            return logits
        return logits - np.log(np.maximum(1 - output, float(limits.epsneg / 2)))


def _is_bounded(output: Node, name: str) -> bool:
    """Whether its last steps give probabilities, whatever the data and the weights are."""
    tape = current()
    xp, free = array_module(tape.device), _free_values(tape, output)
    bounded = {node for node in free if _is_from_users_activation(tape, node, name)}
    if output in free:
        return output in bounded
    steps, twins = tape.between(free, output)
    random, has_varied = np.random.default_rng(0), False
    with np.errstate(all="ignore"), recording(None):
        for size in np.geomspace(30, 0.1, _TRIALS):
            tried: dict[Node, Array] = {}
            for node in free:
                noise = xp.asarray(random.normal(0, size, node.shape), tape.dtype)
                tried[twins[node]] = FUNCTIONS[name][0](noise) if node in bounded else noise
            rows = to_host(evaluate(steps, tried, twins[output], 0)).reshape(-1, output.shape[-1])
            rows = rows[np.isfinite(rows).all(axis=1)]
            if len(rows) and not could_be_probabilities(rows, name):
                return False
            has_varied |= bool(rows.any())
    return has_varied


def _free_values(tape: Tape, output: Node) -> list[Node]:
    """The last ones before the output that could be anything."""
    varies = tape.downstream(node for node in tape.nodes if node.op in ("input", "parameter"))
    seen, free = {output}, []
    for node in reversed(tape.nodes[: output.number + 1]):
        if node not in seen:
            continue
        if (
            node.op in ("input", "parameter", "block", "part", "checked")
            or (node.op == "dense" and node.args[1].op == "parameter")
            or (node.op == "take" and node.args[1] in varies)
        ):
            free.append(node)
        else:
            seen.update(node.args)
    return free


def _is_from_users_activation(tape: Tape, node: Node, name: str) -> bool:
    """Whether a layer that runs in Python gave it, and gives only probabilities."""
    call = node.args[0] if node.op == "part" else node
    if call.op not in ("block", "call") or not call.setting.layer.is_users:
        return False
    probe = Probe(name, tape.training, array_module(tape.device), tape.dtype)
    with recording(None):
        shapes = [call.args[0].shape[1:], node.shape[1:]]
        source = probe.source_of_probabilities([call.setting.layer], shapes, 1)
        is_fused = source is not None and tape.training and probe.hands_errors_on(*source)
    if is_fused:
        raise refusal(
            f"the backward of {call.setting.name} is right only for a network's last layer",
            f"call xpnn.{name} in its place",
            call.setting.site,
        )
    return source is not None
