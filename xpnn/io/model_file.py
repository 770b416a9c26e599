"""Saving and loading a network, with all that training needs to go on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from xpnn.checks import named, whole_number
from xpnn.data.columns import Columns
from xpnn.io import container
from xpnn.io.atomic import Bytes
from xpnn.io.decoding import Decoder
from xpnn.io.encoding import Encoder
from xpnn.io.migration import files
from xpnn.io.pickling import PickleDecoder, PickleEncoder
from xpnn.io.vocabulary import Missing, require_few_layers
from xpnn.layers.base import BaseLayer
from xpnn.layers.tree import parameters_of
from xpnn.losses import LOSSES, CustomLoss, Loss, TracedLoss, resolve_loss
from xpnn.optimizers import Optimizer, Rule
from xpnn.parameter import DTYPES, Parameter
from xpnn.runtime.state import Clock, Run, TrainingState
from xpnn_kernels.formulas import updates


@dataclass
class Contents:
    """All that is stored of a network."""

    layers: list[BaseLayer]
    loss: Any
    state: TrainingState
    dtype: np.dtype
    precision: str
    compiled: bool
    columns: Columns = field(default_factory=Columns)


class _MissingOptimizer(Optimizer):
    """Its `lr` is the `Missing` that explains."""

    @property
    def rule(self) -> Rule:
        return self.lr(0)  # type: ignore[operator, return-value]

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        raise NotImplementedError


def _describe_loss(encoder: Encoder, loss: Loss | None) -> Any:
    if loss is None or LOSSES.get(loss.name) == loss:
        return loss and loss.name
    if type(loss) is CustomLoss:
        return [encoder.code(loss.formula, "loss"), encoder.code(loss.derivative, "loss_deriv")]
    return encoder.code(loss.formula if type(loss) is TracedLoss else loss, "loss")


def _loss(decoder: Decoder, node: Any) -> Loss | None:
    loss = decoder.value(node)
    return resolve_loss(*loss) if type(loss) is list else loss and resolve_loss(loss)


def _describe_training(
    encoder: Encoder, state: TrainingState, parameters: list[Parameter], run: Run | None
) -> dict[str, Any]:
    optimizer, names = state.optimizer, state.rule and state.rule.state
    slots = [
        [
            encoder.value(array, f"optimizer.{name}.{index}")
            for name, array in zip(names, state.slots[parameter], strict=True)
        ]
        if names is not None and parameter in state.slots
        else None
        for index, parameter in enumerate(parameters)
    ]
    clock = vars(state.clock) | {"loss": float(state.clock.loss)}
    kept = optimizer.lr if isinstance(optimizer, _MissingOptimizer) else optimizer
    return {
        "optimizer": encoder.value(kept, "optimizer"),
        "schedule": encoder.schedule(state.schedule),
        "clock": {name: encoder.value(value, "clock") for name, value in clock.items()},
        "slot_names": None if names is None else list(names),
        "slots": None if names is None else slots,
        "run": run and {k: encoder.value(v, f"run.{k}") for k, v in vars(run).items()},
    }


def _clock(decoder: Decoder, node: dict[str, Any]) -> Clock:
    clock = Clock(**{f.name: decoder.value(node[f.name]) for f in fields(Clock)})
    for name in ("epochs", "steps", "rule_start", "schedule_start", "batches"):
        if whole_number(f"the clock's {name}", getattr(clock, name), least=0) >= 2**62:
            raise ValueError(f"the clock's {name} is past the limit of 2**62")
    if max(clock.rule_start, clock.schedule_start) > clock.steps:
        raise ValueError("its clock is damaged: the optimizer starts after the last step")
    clock.loss = float(clock.loss)
    return clock


def _slots(
    decoder: Decoder, node: dict[str, Any], parameters: list[Parameter], dtype: np.dtype
) -> dict[Any, Any]:
    """A parameter that was frozen, or added since the last step, has none."""
    pairs = zip(parameters, decoder.value(node["slots"]), strict=False)
    slots = {parameter: arrays for parameter, arrays in pairs if arrays is not None}
    if len(node["slots"]) != len(parameters) or any(
        [(type(a), a.shape, a.dtype, a.flags.c_contiguous) for a in arrays]
        != [(np.ndarray, p.shape, dtype, True)] * len(node["slot_names"])
        for p, arrays in slots.items()
    ):
        raise ValueError("its architecture disagrees with the tensors of the optimizer's state")
    return slots


def _restore_training(
    decoder: Decoder,
    node: dict[str, Any],
    state: TrainingState,
    parameters: list[Parameter],
    dtype: np.dtype,
) -> None:
    optimizer = decoder.value(node["optimizer"])
    state.optimizer = _MissingOptimizer(optimizer) if isinstance(optimizer, Missing) else optimizer
    if not isinstance(state.optimizer, Optimizer):
        raise ValueError(f"its optimizer is {optimizer!r}, which is not an optimizer")
    state.schedule, state.clock = decoder.value(node["schedule"]), _clock(decoder, node["clock"])
    if node["slot_names"] is not None:
        # Only the names matter: the next `fit` takes the rest from its optimizer.
        state.rule = Rule(updates.sgd, tuple(node["slot_names"]), 0)
        state.slots = _slots(decoder, node, parameters, dtype)
    if node["run"] is not None:
        state.run = Run(**{name: decoder.value(item) for name, item in node["run"].items()})


def _describe(
    encoder: Encoder, contents: Contents, with_training: bool, run: Run | None
) -> dict[str, Any]:
    try:
        layers = [encoder.value(la, f"layers.{i}") for i, la in enumerate(contents.layers)]
    except RecursionError:
        raise ValueError(container.TOO_DEEP) from None
    state, parameters = contents.state, parameters_of(contents.layers)
    return {
        "dtype": contents.dtype.name,
        "precision": contents.precision,
        "compiled": bool(contents.compiled),
        "seed": state.seed,
        "columns": {role: names and list(names) for role, names in vars(contents.columns).items()},
        "layers": layers,
        "loss": _describe_loss(encoder, contents.loss and resolve_loss(contents.loss)),
        "training": _describe_training(encoder, state, parameters, run) if with_training else None,
    }


def _contents(
    decoder: Decoder,
    description: dict[str, Any],
    layers: list[BaseLayer],
    parameters: list[Parameter],
) -> Contents:
    """Its arrays are empty until the decoder fills them."""
    loss, dtype = _loss(decoder, description["loss"]), named("dtype", description["dtype"], DTYPES)
    state = TrainingState(whole_number("seed", description["seed"], least=0))
    if description["training"] is not None:
        _restore_training(decoder, description["training"], state, parameters, dtype)
    precision, compiled = description["precision"], description["compiled"]
    return Contents(
        layers, loss, state, dtype, precision, compiled, Columns(**description["columns"])
    )


def serialise(contents: Contents, with_training: bool, run: Run | None) -> list[Bytes]:
    """The file, in parts. They are views of the weights, so write them at once."""
    encoder = Encoder()
    return container.pack(_describe(encoder, contents, with_training, run), encoder.tensors)


def pickled_form(contents: Contents) -> dict[str, Any]:
    """The parameters are listed, since a layer that refers to its network is read after it."""
    encoder = PickleEncoder()
    form = encoder.form(_describe(encoder, contents, True, contents.state.run))
    return form | {"parameters": parameters_of(contents.layers)}


def unpickled(form: dict[str, Any]) -> Contents:
    decoder, description = PickleDecoder(form), form["description"]
    layers = decoder.value(description["layers"])
    contents = _contents(decoder, description, layers, form["parameters"])
    decoder.fill()
    return contents


def _layers(decoder: Decoder, description: dict[str, Any]) -> list[BaseLayer]:
    layers = decoder.value(list(description["layers"]))
    decoder.require_code()
    require_few_layers(layers)
    if any(p.value.dtype.name != description["dtype"] for p in parameters_of(layers)):
        dtype = description["dtype"]
        raise ValueError(f"its architecture disagrees with its tensors, which are not all {dtype}")
    return layers


def read(
    description: dict[str, Any], tensors: container.Tensors, custom: Mapping[str, Any]
) -> Contents:
    decoder = Decoder(tensors, custom)
    layers = _layers(decoder, description)
    contents = _contents(
        decoder, files.upgraded(description, layers), layers, parameters_of(layers)
    )
    tensors.require_claimed()
    decoder.fill()
    return contents
