"""A fitted Tabular estimator as an ONNX model, from raw columns to the answers of `predict`."""

from typing import Any

import numpy as np

from xpnn.estimators.tabular.cells import FARTHEST, GAP
from xpnn.io.onnx.columns import coded
from xpnn.io.onnx.estimator import finished, labels_of, likeliest, through
from xpnn.io.onnx.terms import DOUBLE, WHOLE


def to_onnx(model: Any) -> bytes:
    (centres, scales), network = model._scaling, model._network
    matrix: Any
    ports, matrix = coded(model._coder, network.dtype)
    scaled = np.minimum(np.maximum((matrix - centres) / scales, -FARTHEST), FARTHEST)
    cells = np.isnan(matrix).where(GAP, scaled)
    outputs = through(network._current_runner().model, cells, len(centres)).astype(DOUBLE)
    if not hasattr(model, "classes_"):
        return finished(
            ports, {"prediction": (outputs.columns(0) * model._unit + model._offset, None)}
        )
    probabilities = outputs / outputs.node("ReduceSum", outputs.constant([1], WHOLE))
    label = labels_of(model.classes_, likeliest(outputs))
    return finished(
        ports, {"label": (label, None), "probabilities": (probabilities, len(model.classes_))}
    )
