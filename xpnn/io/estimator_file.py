"""Saving and loading a fitted estimator: the state of its pickle, as JSON and tensors."""

import datetime as dt
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from xpnn import stored
from xpnn.checks import is_built_in, named
from xpnn.io import container
from xpnn.io.atomic import Bytes
from xpnn.io.decoding import Decoder, Node
from xpnn.io.encoding import Encoder

_KINDS = dict.fromkeys(("MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"))
_TIMES: dict[str, Any] = {kind.__name__: kind for kind in (dt.date, dt.time, dt.datetime)}
_OF_SCIKIT_LEARN = "_metadata_request", "_sklearn_output_config"
_MOST_LISTED = 64  # a longer tuple of text is a tensor, since the header has a limit
_MOST_LABEL_BYTES = 1 << 28


def _sparse_kinds() -> dict[str, type]:
    from scipy import sparse

    return {kind.__name__: kind for kind in (sparse.csr_array, sparse.csr_matrix)}


class _Encoder(Encoder):
    """Adds the forms for labels, names and categories."""

    def value(self, value: Any, place: str) -> Any:
        kind = type(value)
        if kind is tuple and len(value) > _MOST_LISTED:
            if all(isinstance(item, str | None) for item in value):
                text = np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)
                return {"texts": super().value(text, place)}
        elif kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "OUSMm":
            items = value.astype(np.int64) if value.dtype.kind in "Mm" else tuple(value.tolist())
            return {"labels": self.value(items, place), "of": value.dtype.str}
        elif kind is bytes:
            return {"bytes": value.hex()}
        elif _TIMES.get(kind.__name__) is kind:
            return {"iso": value.isoformat(), "of": kind.__name__}
        elif isinstance(value, type) and value in _sparse_kinds().values():
            return {"sparse": value.__name__}
        return super().value(tuple(value) if kind is range else value, place)


class _Decoder(Decoder):
    def __init__(self, tensors: container.Tensors, custom: Mapping[str, Any]) -> None:
        super().__init__(tensors, custom)
        self._forms |= {
            "texts": lambda node: tuple(json.loads(self._filled(node["texts"]).tobytes())),
            "labels": self._labels,
            "bytes": lambda node: bytes.fromhex(node["bytes"]),
            "iso": lambda node: _TIMES[node["of"]].fromisoformat(node["iso"]),
            "sparse": lambda node: _sparse_kinds()[node["sparse"]],
        }

    def _filled(self, node: Node) -> Any:
        value = self.value(node)
        self.fill()
        return value

    def _labels(self, node: Node) -> np.ndarray:
        items, dtype = self._filled(node["labels"]), np.dtype(str(node["of"]))
        if dtype.kind not in "OUSMm" or len(items) * dtype.itemsize > _MOST_LABEL_BYTES:
            raise ValueError(f"it has {len(items)} labels of the dtype {dtype}")
        return items.astype(dtype) if dtype.kind in "Mm" else np.fromiter(items, dtype, len(items))


def serialise(estimator: stored.Stored) -> list[Bytes]:
    encoder, state, kind = _Encoder(), estimator.__getstate__(), type(estimator)
    form = state.pop(stored.FORM)
    description = {
        "estimator": kind.__name__ if is_built_in(estimator) else encoder.code(kind, "estimator"),
        "attributes": {
            k: encoder.value(v, k) for k, v in state.items() if k not in _OF_SCIKIT_LEARN
        },
        "form": {name: encoder.value(value, name) for name, value in form.items()},
    }
    return container.pack(description, encoder.tensors)


def restore(
    description: dict[str, Any], tensors: container.Tensors, custom: Mapping[str, Any], device: str
) -> Any:
    decoder = _Decoder(tensors, custom)
    kind = decoder.value(description["estimator"])
    attributes, form = (
        {name: decoder.value(node) for name, node in description[part].items()}
        for part in ("attributes", "form")
    )
    decoder.require_code()
    tensors.require_claimed()
    decoder.fill()
    if isinstance(description["estimator"], str):
        named("estimator", kind, _KINDS)
    elif not any(kind is code for code in custom.values()):
        raise ValueError("its description is damaged: it names no estimator")
    estimator = stored.blank(description["version"], kind)
    for name in attributes:
        known = getattr(type(estimator), name, None)
        if callable(known) or isinstance(known, property) or name in estimator._internals:
            raise ValueError(f"its description is damaged: it has a value for {name!r}")
    state = attributes | {stored.FORM: form}
    estimator.__setstate__(state if device == "auto" else estimator._placed(state, device))
    estimator._require_sound()
    return estimator
