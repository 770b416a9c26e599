"""Saving and loading a network, with all that training needs to go on."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.backend.devices import resolve_device, working_on
from xpnn.checks import whole_number
from xpnn.io import container
from xpnn.io.atomic import Bytes, PathLike
from xpnn.io.decoding import Decoder, by_name
from xpnn.io.encoding import Encoder
from xpnn.io.vocabulary import Missing, require_few_layers
from xpnn.layers.base import BaseLayer
from xpnn.losses import LOSSES, CustomLoss, Loss, resolve_loss
from xpnn.optimizers import Optimizer, Rule
from xpnn.parameter import Parameter
from xpnn.training.model import parameters_of
from xpnn.training.state import USERS_SCHEDULE, Clock, Run, TrainingState, is_users_schedule
from xpnn_kernels.formulas import updates

if TYPE_CHECKING:
    from xpnn.network import Network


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
    return encoder.code(loss, "loss")


def _loss(decoder: Decoder, node: Any) -> Loss | None:
    loss = decoder.value(node)
    if isinstance(loss, Missing):
        loss = [loss, loss]
    return resolve_loss(*loss) if type(loss) is list else loss and resolve_loss(loss)


def _describe_training(
    encoder: Encoder, state: TrainingState, parameters: list[Parameter], run: Run | None
) -> dict[str, Any]:
    optimizer, schedule = state.optimizer, state.schedule
    if is_users_schedule(schedule):
        schedule = USERS_SCHEDULE
    names = state.rule.state if state.rule is not None and state.has_slots_for(parameters) else None
    slots = names and [
        [
            encoder.value(array, f"optimizer.{name}.{index}")
            for name, array in zip(names, arrays, strict=True)
        ]
        for index, arrays in enumerate(state.slots.values())
    ]
    clock = vars(state.clock) | {"loss": float(state.clock.loss)}
    kept = optimizer.lr if isinstance(optimizer, _MissingOptimizer) else optimizer
    return {
        "optimizer": encoder.value(kept, "optimizer"),
        "schedule": encoder.value(schedule, "schedule"),
        "clock": {name: encoder.value(value, "clock") for name, value in clock.items()},
        "slot_names": None if names is None else list(names),
        "slots": slots or None,
        "run": run and {k: encoder.value(v, f"run.{k}") for k, v in vars(run).items()},
    }


def _clock(decoder: Decoder, node: dict[str, Any]) -> Clock:
    clock = Clock(**{field.name: decoder.value(node[field.name]) for field in fields(Clock)})
    for name in ("epochs", "steps", "rule_start", "schedule_start", "batches"):
        if whole_number(f"the clock's {name}", getattr(clock, name), least=0) >= 2**62:
            raise ValueError(f"the clock's {name} is past the limit of 2**62")
    if max(clock.rule_start, clock.schedule_start) > clock.steps:
        raise ValueError("its clock is damaged: the optimizer starts after the last step")
    clock.loss = float(clock.loss)
    return clock


def _slots(decoder: Decoder, node: dict[str, Any], parameters: list[Parameter]) -> dict[Any, Any]:
    count = len(node["slot_names"])
    slots = decoder.value(node["slots"] or []) if count else [[] for _ in parameters]
    found = [[(type(a), a.shape, a.dtype, a.flags.c_contiguous) for a in some] for some in slots]
    if found != [[(np.ndarray, p.shape, p.value.dtype, True)] * count for p in parameters]:
        raise ValueError("its architecture disagrees with the tensors of the optimizer's state")
    return dict(zip(parameters, slots, strict=True))


def _restore_training(
    decoder: Decoder, node: dict[str, Any], state: TrainingState, parameters: list[Parameter]
) -> None:
    optimizer = decoder.value(node["optimizer"])
    state.optimizer = _MissingOptimizer(optimizer) if isinstance(optimizer, Missing) else optimizer
    if not isinstance(state.optimizer, Optimizer):
        raise ValueError(f"its optimizer is {optimizer!r}, which is not an optimizer")
    state.schedule, state.clock = decoder.value(node["schedule"]), _clock(decoder, node["clock"])
    if node["slot_names"] is not None:
        # Only the names matter: the next `fit` takes the rest from its optimizer.
        state.rule = Rule(updates.sgd, tuple(node["slot_names"]), 0)
        state.slots = _slots(decoder, node, parameters)
    if node["run"] is not None:
        state.run = Run(**{name: decoder.value(item) for name, item in node["run"].items()})


def serialise(net: "Network", with_training: bool, run: Run | None) -> list[Bytes]:
    """The contents of the file, in parts. They are views of the weights, so write them at once."""
    require_few_layers(net.layers)
    if net.layers:
        net._current_runner()  # gives any new layer its weights
    encoder, state = Encoder(), net._state
    with working_on(net.device):
        try:
            layers = [encoder.value(la, f"layers.{i}") for i, la in enumerate(net.layers)]
        except RecursionError:
            raise ValueError(container.TOO_DEEP) from None
        parameters = parameters_of(net.layers)
        description = {
            "dtype": net.dtype.name,
            "precision": net._precision,
            "compiled": bool(net._compiled),
            "seed": state.seed,
            "layers": layers,
            "loss": _describe_loss(encoder, net.loss and resolve_loss(net.loss)),
            "training": _describe_training(encoder, state, parameters, run)
            if with_training
            else None,
        }
    return container.pack(description, encoder.tensors)


def _layers(decoder: Decoder, description: dict[str, Any]) -> list[BaseLayer]:
    layers = decoder.value(list(description["layers"]))
    if missing := decoder.missing:
        listed = ", ".join(f"{name} (at {code.place})" for name, code in missing.items())
        keys = ", ".join(f"{name!r}: ..." for name in missing)
        raise ValueError(
            f"it needs code of yours, which a file cannot hold: {listed}. Pass custom={{{keys}}}, "
            "or list named classes and functions in custom=[...]"
        )
    require_few_layers(layers)
    if any(p.value.dtype.name != description["dtype"] for p in parameters_of(layers)):
        dtype = description["dtype"]
        raise ValueError(f"its architecture disagrees with its tensors, which are not all {dtype}")
    return layers


def load(
    path: PathLike, device: str = "auto", *, custom: Iterable[Any] | Mapping[str, Any] = ()
) -> "Network":
    """Read what `Network.save` or `Checkpoint` wrote. No code is imported or taken from the file.

    `custom` lists your own layer classes and functions, or maps the file's names for them to them.
    A loss, optimizer or schedule of yours is needed only to go on training.
    """
    from xpnn.network import Network

    resolve_device(device)  # a fault here is not the file's
    supplied = by_name(custom)
    with container.opened(path) as (description, tensors):
        decoder = Decoder(tensors, supplied)
        layers, loss = _layers(decoder, description), _loss(decoder, description["loss"])
        state = TrainingState(whole_number("seed", description["seed"], least=0))
        if description["training"] is not None:
            _restore_training(decoder, description["training"], state, parameters_of(layers))
        if tensors.unclaimed:
            raise ValueError(
                f"its architecture has no place for the tensor {min(tensors.unclaimed)!r}"
            )
        decoder.fill()
        settings = {name: description[name] for name in ("dtype", "precision", "compiled")}
        net = Network(layers, loss, device=device, seed=state.seed, **settings)
    net._adopt(state)
    return net
