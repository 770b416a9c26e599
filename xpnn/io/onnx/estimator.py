"""What the estimators' ONNX models share after the encoding: the network, and the answers."""

from collections.abc import Mapping

import numpy as np

from xpnn.backend.devices import working_on
from xpnn.io.onnx import export
from xpnn.io.onnx.graph import Port
from xpnn.io.onnx.terms import TEXT, WHOLE, Term
from xpnn.runtime.model import Model


def through(model: Model, x: Term, width: int) -> Term:
    """Its prediction for a matrix with this many columns."""
    graph = x.graph
    x = x.astype(model.dtype)
    with working_on(model.device):
        port = Port(x.edge.name, x.dtype, ["batch", width])
        ((_, edge),) = export.outputs_of(graph, model, (width,), [port], "batch")
    return Term(graph, edge, model.dtype)


def likeliest(scores: Term) -> Term:
    """The place of the highest in each row."""
    return scores.node("ArgMax", dtype=WHOLE, rank=1, axis=1, keepdims=0)


def labels_of(classes: np.ndarray, choices: Term) -> Term:
    """ONNX has only numbers, booleans and text, so any other label is given as its text."""
    if classes.dtype.kind not in "biuf":
        texts = [label.decode() if isinstance(label, bytes) else str(label) for label in classes]
        if len(set(texts)) < len(texts):
            raise ValueError(
                f"cannot export the classes {classes.tolist()}: as text, two are alike"
            )
        classes = np.array(texts, TEXT)
    return choices.constant(classes, classes.dtype).node("Gather", choices)


def finished(inputs: list[Port], answers: Mapping[str, tuple[Term, int | None]]) -> bytes:
    """Each answer has its number of columns, or None if it is a vector."""
    outputs = [
        (Port(name, term.dtype, ["batch"] if width is None else ["batch", width]), term.edge)
        for name, (term, width) in answers.items()
    ]
    graph = next(iter(answers.values()))[0].graph
    return export.serialised(graph, inputs, outputs)
