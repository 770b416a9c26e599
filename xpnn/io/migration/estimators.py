"""The MLP estimators in an unversioned pickle."""

from typing import Any

import numpy as np

from xpnn.estimators.mlp.storage import Form, describe_training
from xpnn.io.migration.encoder import array_description, frame_encoder_description


def mlp_form(state: Form) -> Form:
    """It takes the internals out of `state`."""
    model, encoder, view, pace = (
        old and vars(old)
        for old in (state.pop(name, None) for name in ("_model", "_encoder", "_view", "_pace"))
    )
    if encoder is not None:
        encoder = frame_encoder_description(encoder)
    elif model is not None and model["inputs"] is not None:
        names = state.get("feature_names_in_")
        encoder = array_description(vars(model["inputs"])["centre"], model["dtype"], names)
    return {
        "model": model and _model(model),
        "encoder": encoder,
        "view": view and {"lists": view["lists"], "shown": view["_shown"]},
        "pace": pace and (pace["stalled_epochs"], pace["slowdowns"]),
        "fixed": state.pop("_fixed", None),
    }


def _model(old: Form) -> Form:
    training = old["net"]._state
    return {
        "weights": [(np.array(layer.weights), np.array(layer.bias)) for layer in old["dense"]],
        "dtype": old["dtype"].name,
        "seed": old["seed"],
        "activation": old["activation"] or "identity",
        "dropout": old["dropout"],
        "device": old["_device"],
        "objective": vars(old["objective"])["name"],
        "is_settled": True,
        "inputs": old["inputs"] and _inputs(old["inputs"].__dict__, old["dtype"]),
        "targets": old["targets"] and _targets(old["targets"].__dict__),
        "training": describe_training(training, old["dense"]) | {"seed": training.seed},
    }


def _inputs(old: Form, dtype: Any) -> Form:
    """It was (clip(raw, *bounds) - centre) / spread. With no memory of its rows, it stays so."""
    centre, spread, reach = old["centre"], old["spread"], old["reach"]
    largest = float(np.finfo(dtype).max)
    endless = np.outer([-1, 1], np.full(len(centre), largest))
    knots = endless if old["bounds"] is None else np.clip(old["bounds"], -largest, largest)
    scaling = {
        "median": centre,
        "knots": knots,
        "slopes": 1 / spread[None],
        "centre": centre,
        "spread": spread,
        "ends": np.where(reach > 0, endless, centre),
        "rare_rows": np.full(len(centre), np.inf),
        "spans": endless * np.inf,  # so that no value is far
    }
    return {"scaling": scaling, "seen": None}


def _targets(old: Form) -> Form:
    is_constant = old["reach"] == 0
    return {
        "centre": old["centre"],
        "spread": old["spread"],
        "is_constant": is_constant,
        "seen": None,
    }
