"""A fitted MLP estimator as an ONNX model, from raw columns to the answers of `predict`."""

from typing import Any

import numpy as np
from scipy.special import expit

from xpnn.estimators.mlp.raw import raw_network
from xpnn.io.migration.encoder import array_description
from xpnn.io.onnx.columns import one_hot
from xpnn.io.onnx.estimator import finished, labels_of, likeliest, through
from xpnn.io.onnx.terms import WHOLE, side_by_side
from xpnn.tables.encoder import TableEncoder


def _probabilities(logits: Any, count: int, activation: str) -> Any:
    if activation == "softmax":
        return logits.node("Softmax")
    return expit(side_by_side([-logits, logits])) if count == 2 else logits * 0 + 1


def to_onnx(mlp: Any) -> bytes:
    model = mlp._fitted_model()
    inputs, outputs = model.sizes[0], model.sizes[-1]
    encoder = mlp._encoder or TableEncoder.from_description(
        array_description(np.zeros(inputs), model.dtype, getattr(mlp, "feature_names_in_", None))
    )
    ports, matrix = one_hot(encoder, model.dtype)
    network = raw_network(model, None, gives_logits=True)
    output: Any = through(network._current_runner().model, matrix, inputs)
    activation = model.objective.out_activation
    if activation in ("identity", "exp"):
        output = np.exp(output) if activation == "exp" else output
        answer = (output.columns(0), None) if outputs == 1 else (output, outputs)
        return finished(ports, {"prediction": answer})
    count = len(mlp.classes_)
    label: tuple[Any, int | None]
    if mlp._is_multilabel:
        label, probabilities = ((output > 0).astype(WHOLE), count), expit(output)
    else:
        scores = side_by_side([-output, output]) if count == 2 else output
        label = labels_of(mlp.classes_, likeliest(scores)), None
        probabilities = _probabilities(output, count, activation)
    return finished(ports, {"label": label, "probabilities": (probabilities, count)})
