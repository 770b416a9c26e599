"""Checking a layer's `backward` against finite differences of its `forward`."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, as_real_array, device_of, to_device, to_host
from xpnn.backend.devices import working_on
from xpnn.layers.adapter import shaped
from xpnn.layers.base import BaseLayer, FusedLayer
from xpnn.layers.tree import reachable
from xpnn.training.state import TrainingState, move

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
        _check(copy.deepcopy(layer), to_host(x).astype(np.float64), device_of(x), tolerance)
    return True


def _check(layer: BaseLayer, x: np.ndarray, device: str, tolerance: float) -> None:
    """The layer and x are nudged on the host; copies of them run on the device."""
    random = np.random.default_rng(0)

    def run(twin: BaseLayer) -> np.ndarray:
        if device != "cpu":
            move([twin], TrainingState(0), device)
        return to_host(twin.forward(to_device(x.copy(), device)))

    family = reachable([layer])
    for member in family:
        vars(member).update(training=member.training or member._is_in_network, trainable=True)
        if isinstance(member, FusedLayer):
            member.seed_alone(np.random.default_rng)
        for parameter in member._parameters.values():
            parameter.join(x.dtype, lambda: random)
    output = run(layer)
    pull = random.normal(size=np.shape(output))
    noise = 1e-9 * max(1, np.abs(output * pull).sum())  # what rounding leaves in a difference
    move([layer], TrainingState(0), "cpu")

    # Each call gets its own copy, so that a random layer draws the same numbers every time.
    def objective() -> float:
        return float(np.sum(run(copy.deepcopy(layer)) * pull))

    twin = copy.deepcopy(layer)
    run(twin)
    claimed = {"the input": (x, twin.backward(to_device(pull.copy(), device), 0.0))}
    if layer.takes_tokens:
        claimed.clear()
    for index, (member, its_twin) in enumerate(zip(family, reachable([twin]), strict=True)):
        for name, parameter in member._parameters.items():
            # One that it holds may be left out on purpose.
            if parameter.trainable and (member is layer or name in its_twin.gradients):
                label = f"{name} in its layer {index}, {member!r}," if index else name
                claimed[label] = parameter.value, its_twin.gradients.get(name)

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
