"""Model files of format version 1, which had no checksums, column names or frozen layers."""

from collections.abc import Sequence
from typing import Any

from xpnn.layers.base import BaseLayer
from xpnn.layers.tree import members, parameters_of, walk


def upgraded(description: dict[str, Any], layers: Sequence[BaseLayer]) -> dict[str, Any]:
    """The description in today's form, given the layers that were read from it."""
    if description["version"] > 1:
        return description
    training = description["training"]
    if training is not None:
        training = training | {"clock": upgraded_clock(training["clock"])}
    if training is not None and training["slot_names"] is not None:
        known = _parameters_in_version_1(layers)
        slots = (training["slots"] or []) if training["slot_names"] else [[] for _ in known]
        if len(slots) != len(known):
            raise ValueError("its architecture disagrees with the tensors of the optimizer's state")
        by_parameter = dict(zip(known, slots, strict=True))
        training = training | {"slots": [by_parameter.get(p) for p in parameters_of(layers)]}
    return description | {"columns": {"x": None, "y": None}, "training": training}


def upgraded_clock(fields: dict[str, Any]) -> dict[str, Any]:
    return {"batching" if name == "course" else name: value for name, value in fields.items()}


def _parameters_in_version_1(layers: Sequence[BaseLayer]) -> list[Any]:
    """It looked for held layers in attributes, and in containers there, but no deeper."""
    found = list({id(layer): layer for layer in walk(layers)}.values())
    for layer in found:  # which grows
        for value in vars(layer).values() if layer.is_users else ():
            held = (item for item in members(value) if isinstance(item, BaseLayer))
            found += (inner for inner in walk(held) if all(inner is not seen for seen in found))
    return list(dict.fromkeys(p for layer in found for p in layer.named_parameters().values()))
