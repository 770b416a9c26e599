"""Mistakes in traced code that would train the wrong thing without any error."""

import warnings
from collections.abc import Iterable
from typing import Any

from xpnn.layers.base import BaseLayer
from xpnn.layers.tree import frozen_in, reachable
from xpnn.tracing.elementwise import ELEMENTWISE
from xpnn.tracing.tape import Node, Site, Tape, refusal


def require_no_crossing(tape: Tape, x: Node, y: Node, site: Site) -> None:
    """The commonest slip in a loss pairs every target with every output."""
    rows, outputs = x.shape[0], tape.downstream([x])
    targets = tape.downstream([y]) - outputs
    for node in tape.nodes:
        if node.op not in ELEMENTWISE or node.shape != (rows, rows) or rows == 1:
            continue
        for own, other in (((rows,), (rows, 1)), ((rows, 1), (rows,))):
            has_target = any(arg.shape == own and arg in targets for arg in node.args)
            if has_target and any(arg.shape == other and arg in outputs for arg in node.args):
                raise refusal(
                    f"y of shape {own} meets an output of shape {other}, which pairs each "
                    "target with every output",
                    "write [:, 0] after the column; or [None] after the other, if you mean it",
                    site,
                )


def require_one_use(tape: Tape) -> None:
    """A user's `backward` reads what its last `forward` has kept."""
    last: dict[int, Node] = {}
    for node in tape.nodes:
        if node.op in ("block", "block_gradients"):
            for layer in reachable([node.setting.layer]):
                if node.op == "block":
                    last[id(layer)] = node
                elif layer.has_own_backward and last[id(layer)] is not node.args[1]:
                    raise refusal(
                        f"{layer!r} is called twice, but its backward knows only the last input",
                        "make one for each place, or delete its backward",
                        last[id(layer)].setting.site,
                    )


def warn_of_strays(tape: Tape, objects: Iterable[Any]) -> None:
    """`objects` are all that the traced code can reach."""
    read = {node.setting[0] for node in tape.nodes if node.op == "parameter"}
    layers = [one for one in objects if isinstance(one, BaseLayer)]
    frozen = frozen_in(layers)
    for layer in layers:
        if id(layer) in tape.owned or id(layer) in frozen or layer._is_in_network:
            continue
        if any(p in read and p.trainable for p in layer.named_parameters().values()):
            warnings.warn(
                f"{layer!r} is used but not trained, since no layer of the network holds it; keep "
                "it in an attribute from the start, or set its trainable to False",
                stacklevel=2,
            )
