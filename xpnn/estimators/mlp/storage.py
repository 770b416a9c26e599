"""A fitted MLP estimator's internals as plain data, and back."""

from dataclasses import astuple, fields, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpnn.backend.arrays import to_host
from xpnn.backend.devices import is_usable
from xpnn.checks import named
from xpnn.estimators.mlp.model import ScaledModel
from xpnn.estimators.mlp.objective import LOGISTIC, REGRESSION, SOFTMAX
from xpnn.estimators.mlp.raw import RawView
from xpnn.estimators.mlp.scalers import InputScaler, TargetScaler
from xpnn.estimators.mlp.scaling import Scaling
from xpnn.estimators.mlp.seen import Seen
from xpnn.estimators.mlp.sketch import Sketch
from xpnn.estimators.mlp.stochastic import Pace
from xpnn.io.migration import retired
from xpnn.optimizers import Rule
from xpnn.parameter import DTYPES, aligned_copy
from xpnn.runtime.state import Clock, TrainingState
from xpnn.stored import FORM
from xpnn.tables.encoder import TableEncoder
from xpnn_kernels.formulas import updates

Form = dict[str, Any]

INTERNALS = "_model", "_encoder", "_view", "_pace", "_fixed"
_OBJECTIVES = {objective.name: objective for objective in (SOFTMAX, LOGISTIC, *REGRESSION.values())}

retired.stand_in_for("xpnn.estimators.mlp")


def describe(attributes: Form) -> Form:
    model, encoder, view, pace, fixed = map(attributes.get, INTERNALS)
    return {
        "model": model and _describe_model(model),
        "encoder": None if encoder is None else encoder.describe(),
        "view": view and {"lists": view.lists, "shown": view._shown},
        "pace": pace and astuple(pace),
        "fixed": fixed,
    }


def restore(form: Form) -> Form:
    """The attributes that it had."""
    view = form["view"] and RawView()
    if view:
        view.lists, view._shown = form["view"]["lists"], form["view"]["shown"]
    model = form["model"] and _model(form["model"])
    encoder = form["encoder"] and TableEncoder.from_description(form["encoder"])
    values = model, encoder, view, form["pace"] and Pace(*form["pace"]), form["fixed"]
    return {name: v for name, v in zip(INTERNALS, values, strict=True) if v is not None}


def placed(state: Form, device: str) -> Form:
    form = state[FORM]
    return state | {FORM: form | {"model": form["model"] and form["model"] | {"device": device}}}


def require_sound(mlp: Any, model: ScaledModel) -> None:
    """For one that came from a file. Its layers have checked their own arrays."""
    (inputs, *_, outputs), encoder = model.sizes, mlp._encoder
    sizes = [(layer.in_size, layer.out_size) for layer in model.dense]
    found = [sizes == list(pairwise(model.sizes))]
    if encoder is not None:
        found.append(len(encoder.schema.numeric) + len(encoder.indicators) == inputs)
    found.append(mlp.n_features_in_ == (inputs if encoder is None else encoder.schema.width))
    for record, width in ((model.scaling, inputs), (model.targets, outputs)):
        values = _fields(record, seen=None).values() if record else ()
        found += [np.shape(value)[-1] == width for value in values if value is not None]
    if hasattr(mlp, "predict_proba"):
        found.append(mlp.classes_.ndim == 1 and mlp._head(None) == (model.objective, outputs))
    if not all(found):
        raise ValueError("its weights disagree with each other, its columns or its targets")
    model.output_bounds  # noqa: B018  (it reads the rest of the targets' scaler)


def _fields(record: Any, **replaced: Any) -> Form:
    return {field.name: getattr(record, field.name) for field in fields(record)} | replaced


def _describe_seen(seen: Seen | None) -> Form | None:
    if seen is None:
        return None
    seen = seen.without_rows()
    unlinked = seen.unlinked and _fields(seen.unlinked)
    return _fields(seen, sketch=_fields(seen.sketch), unlinked=unlinked)


def _seen(form: Form | None) -> Seen | None:
    if form is None:
        return None
    unlinked = form["unlinked"] and Sketch(**form["unlinked"])
    return replace(Seen(**form), sketch=Sketch(**form["sketch"]), unlinked=unlinked)


def describe_training(state: TrainingState, dense: list[Any]) -> Form:
    """The optimizer's arrays for each matrix and bias, and the counts of steps."""
    parameters = (parameter for layer in dense for parameter in layer._parameters.values())
    return {
        "clock": vars(state.clock) | {"loss": float(state.clock.loss)},
        "slot_names": state.rule and state.rule.state,
        "slots": [list(map(to_host, state.slots.get(p, ()))) for p in parameters],
    }


def _describe_model(model: ScaledModel) -> Form:
    inputs, targets = model.inputs, model.targets
    return {
        "weights": model.weights(),
        "dtype": model.dtype.name,
        "seed": model.seed,
        "activation": model.activation or "identity",
        "dropout": model.dropout,
        "device": model._device,
        "objective": model.objective.name,
        "is_settled": model.is_settled,
        "inputs": inputs
        and {"scaling": _fields(inputs.scaling), "seen": _describe_seen(inputs.seen)},
        "targets": targets and _fields(targets, seen=_describe_seen(targets.seen)),
        "training": describe_training(model.net._state, model.dense)
        | {"seed": model.net._state.seed},
    }


def _model(form: Form) -> ScaledModel:
    inputs, targets, device = form["inputs"], form["targets"], form["device"]
    scalers = (
        inputs and InputScaler(Scaling(**inputs["scaling"]), _seen(inputs["seen"])),
        targets and TargetScaler(**targets | {"seen": _seen(targets["seen"])}),
    )
    device = device if device == "auto" or is_usable(device) else "cpu"
    settings: Any = SimpleNamespace(
        activation=form["activation"], dropout=form["dropout"], device=device
    )
    objective, dtype = _OBJECTIVES[form["objective"]], named("dtype", form["dtype"], DTYPES)
    model = ScaledModel(form["weights"], settings, objective, scalers, dtype, form["seed"])
    model.is_settled = form["is_settled"]

    training, state = form["training"], model.net._state
    state.seed, state.clock = training["seed"], Clock(**training["clock"])
    if (names := training["slot_names"]) is not None:
        state.rule = Rule(updates.sgd, tuple(names), 0)  # the next `fit` takes the rest anew
        saved = iter(training["slots"])
        for layer in model.net.layers:
            for parameter in layer._parameters.values():
                arrays = (
                    next(saved)
                    if parameter.trainable
                    else [0 * to_host(parameter.value)] * len(names)
                )
                expected = [(parameter.shape, dtype)] * len(names)
                if arrays and [(array.shape, array.dtype) for array in arrays] != expected:
                    raise ValueError("its weights disagree with the optimizer's state")
                state.slots[parameter] = list(map(aligned_copy, arrays))
    model.net._start_afresh(was_loaded=True)
    return model
