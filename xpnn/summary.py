"""A network as a table."""

import math

from xpnn.backend.arrays import Shape
from xpnn.data.fields import Packed
from xpnn.layers.base import batch_shape
from xpnn.layers.tree import parameters_of
from xpnn.losses import CustomLoss
from xpnn.runtime.model import Model

_IN_PYTHON = "runs in Python, and splits the compiled step"


def _shown(shape: Shape) -> str:
    return repr(shape) if isinstance(shape, Packed) else batch_shape(shape)


def summarise(model: Model, input_shape: Shape | None, device: str) -> str:
    if input_shape is None and model.first_dense is not None:
        input_shape = (model.first_dense.in_size,)
    outputs = ["?"] * len(model.layers)
    if input_shape is not None:
        outputs = list(map(_shown, model.shapes(input_shape)[1:]))

    rows = [("", "Layer", "Output", "Parameters", "")]
    for index, (layer, output) in enumerate(zip(model.layers, outputs, strict=True)):
        count = sum(math.prod(parameter.shape) for parameter in parameters_of([layer]))
        notes = {"frozen": id(layer) in model.frozen, _IN_PYTHON: layer.runs_in_python}
        note = "; ".join(text for text, applies in notes.items() if applies)
        rows.append((str(index), repr(layer), output, f"{count:,}", note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "><<><", widths, strict=True)
        ).rstrip()
        for row in rows
    ]

    total = sum(math.prod(parameter.shape) for parameter in model.parameters)
    loss = "not set" if model.loss is None else model.loss.name
    if isinstance(model.loss, CustomLoss):
        loss += f" ({_IN_PYTHON})"
    return "\n".join([*lines, f"{total:,} parameters, {model.dtype} on {device}; loss: {loss}"])
