"""Checking a layer's gradients against finite differences of its `forward`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, as_real_array, device_of, to_device, to_host
from xpnn.backend.devices import working_on
from xpnn.layers.adapter import shaped
from xpnn.layers.base import BaseLayer, FusedLayer
from xpnn.layers.tree import reachable, walk
from xpnn.parameter import Parameter
from xpnn.runtime.state import TrainingState, move
from xpnn.tracing.tape import Tape, recording

_MOST_ELEMENTS = 256
_STEP = 1e-6


def check_gradients(layer: BaseLayer, x: Any, tolerance: float = 1e-5) -> bool:
    """Return True if the gradients of the input and of each parameter in it are right.

    Otherwise raise `AssertionError`, naming the worst element. The work is done on a copy of the
    layer, in float64, and on up to 256 elements of each array. `tolerance` is relative to the
    array's largest gradient. Keep x away from kinks, such as a ReLU's at zero.
    """
    x = as_real_array(x, "x")
    with working_on(device_of(x)):
        _check(copy.deepcopy(layer), to_host(x), device_of(x), tolerance)
    return True


Claims = dict[str, tuple[Array, Array]]
"""By name, an array and the gradient that is given for it."""


def _labelled(layer: BaseLayer) -> Iterator[tuple[str, int, str, Parameter]]:
    """Each parameter to train: what to call it, its layer's place in `reachable`, and its name."""
    for index, member in enumerate(reachable([layer])):
        for name, parameter in member._parameters.items():
            if parameter.trainable:
                label = f"{name} in its layer {index}, {member!r}," if index else name
                yield label, index, name, parameter


def _by_backward(
    layer: BaseLayer, x: np.ndarray, device: str, random: "np.random.Generator"
) -> tuple[Callable[[], Array], Claims]:
    """The terms of a random sum of the outputs, and that sum's gradients."""

    def run(twin: BaseLayer) -> np.ndarray:
        if device != "cpu":
            move([twin], TrainingState(0), device)
        return to_host(twin.forward(to_device(x.copy(), device)))

    pull = random.normal(size=np.shape(run(layer)))
    move([layer], TrainingState(0), "cpu")
    run(twin := copy.deepcopy(layer))
    claims = {"the input": (x, twin.backward(to_device(pull.copy(), device), 0.0))}
    members = reachable([twin])
    for label, index, name, parameter in _labelled(layer):
        if not index or name in members[index].gradients:  # a held layer may be left out
            claims[label] = parameter.value, members[index].gradients.get(name)
    # Each call gets its own copy, so that a random layer draws the same numbers every time.
    return lambda: run(copy.deepcopy(layer)) * pull, claims


def _by_tracing(
    layer: BaseLayer, x: np.ndarray, device: str, random: "np.random.Generator"
) -> tuple[Callable[[], Array], Claims]:
    from xpnn.layers.tracing import attributes_in_trace
    from xpnn.tracing import array, evaluation, gradients, guarding

    labels = {parameter: label for label, *_, parameter in _labelled(layer)}
    with recording(tape := Tape(x.dtype)):
        given = array.emit("input", [], x.shape, "f")
        sources = {given.node: "the input"}
        result, _ = guarding.guarded(layer, layer, (given,), attributes_in_trace)
        outputs = [array.Traced(node).ravel() for node in guarding.traced_parts(result)]
        flat = array.lift(np.concatenate(outputs)).astype(float)
        terms = (flat * random.normal(size=flat.shape)).node
        own = (n for n in tape.nodes if n.op == "parameter" and n.setting[0] in labels)
        sources |= {node: labels[node.setting[0]] for node in own}
        found = gradients.backpropagate(array.Traced(terms), flat * 0 + 1, list(sources))
        roots = {source: found[source].node for source in found}
    value = partial(evaluation.evaluate, tape, {next(iter(sources)): x}, seed=0)
    arrays = {node: node.setting[0].value if node.op == "parameter" else x for node in sources}
    return partial(value, terms), {
        label: (arrays[node], value(roots[node]) if node in roots else np.zeros(node.shape))
        for node, label in sources.items()
    }


def _check(layer: BaseLayer, x: np.ndarray, device: str, tolerance: float) -> None:
    """The layer and x are nudged on the host."""
    random = np.random.default_rng(0)
    for member in reachable([layer]):
        vars(member).update(training=member.training or member._is_in_network, trainable=True)
        if isinstance(member, FusedLayer):
            member.seed_alone(np.random.default_rng)
        for parameter in member._parameters.values():
            parameter.join(np.dtype(np.float64), lambda: random)
    is_whole, x = x.dtype.kind != "f", x.astype(np.float64)
    is_traced = any(member.is_traced for member in walk([layer]))
    if is_traced:
        move([layer], TrainingState(0), "cpu")
    terms, claimed = (_by_tracing if is_traced else _by_backward)(layer, x, device, random)
    noise = 1e-9 * max(1, np.abs(terms()).sum())  # what rounding leaves in a difference
    if layer.takes_tokens or (is_traced and is_whole):
        del claimed["the input"]

    def objective() -> float:
        return float(np.sum(terms()))

    for name, (array, gradient) in claimed.items():
        gradient = shaped(
            to_host(gradient), array.shape, f"{layer!r}.backward, for {name},"
        ).reshape(-1)
        picks = random.permutation(array.size)[:_MOST_ELEMENTS]
        measured = np.array([_slope(objective, array, pick) for pick in picks])
        errors = np.abs(measured - gradient[picks])
        worst = errors.argmax()
        if not errors[worst] <= tolerance * np.abs(measured).max() + noise:
            place = tuple(map(int, np.unravel_index(picks[worst], array.shape)))
            raise AssertionError(
                f"{layer!r}: the gradient of {name} at {place} is {gradient[picks[worst]]:.6g}, "
                f"but finite differences give {measured[worst]:.6g}"
            )


def _slope(objective: Callable[[], float], array: Array, index: int) -> float:
    original = array.flat[index]
    step = _STEP * max(1, abs(original))
    ends = []
    for value in (original + step, original - step):
        array.flat[index] = value
        ends.append(objective())
    array.flat[index] = original
    return (ends[0] - ends[1]) / (2 * step)
