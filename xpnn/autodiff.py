"""Derivatives of functions that are written in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn.backend.arrays import as_float_array, device_of
from xpnn.backend.devices import working_on
from xpnn.layers.tracing import attributes_in_trace
from xpnn.runtime.slips import require_one_use
from xpnn.tracing import elementwise
from xpnn.tracing.array import Traced, emit, lift
from xpnn.tracing.evaluation import evaluate
from xpnn.tracing.gradients import backpropagate
from xpnn.tracing.guarding import prepared, watching
from xpnn.tracing.tape import Tape, active, current, recording


def grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function `x -> d sum(function(x)) / dx`, whose result has the shape of x.

    Where each row of the output depends on its own row of x, as a network's does, that is each
    row's own gradient: `grad(net)(x)` is a saliency map. Further arguments are passed on.

    It works on arrays, and inside a layer or a loss, where training goes back through it. It nests:

    >>> grad(grad(lambda x: x**3))(np.array([1.0, 2.0]))
    array([ 6., 12.])
    """

    def gradient(x: Any, *args: Any, **keywords: Any) -> Any:
        if active.get() is not None:
            return _traced_gradient(function, lift(x), args, keywords)
        if hasattr(x, "columns"):
            raise TypeError("grad takes an array, which has no names; pass x[columns].to_numpy()")
        array = as_float_array(x, "x")
        tape = Tape(array.dtype, device_of(array))
        with working_on(tape.device):
            with recording(tape), prepared(watching(function), attributes_in_trace):
                given = emit("input", [], array.shape, "f")
                source, root = given.node, _traced_gradient(function, given, args, keywords).node
            require_one_use(tape)
            return evaluate(tape, {source: array}, root)

    return gradient


def _traced_gradient(function: Any, x: Traced, args: Any, keywords: Any) -> Any:
    tape = current()
    # A value of its own, since the function may also reach x by another way.
    variable = elementwise.identity("same", x.astype(float), mark=tape.next_serial()).node
    before, tape.is_in_grad = tape.is_in_grad, True
    try:
        output = function(Traced(variable), *args, **keywords)
    finally:
        tape.is_in_grad = before
    if output is None or isinstance(output, tuple | list | dict):
        raise TypeError(
            f"grad needs a function that returns one array, not a {type(output).__name__}; "
            "choose one, as in grad(lambda x: net(x)[0])"
        )
    output = lift(output).astype(float)
    found = backpropagate(output, lift(np.ones_like(output)), [variable])
    return found[variable].copy() if found else np.zeros_like(Traced(variable))


def stop_gradient(x: Any) -> Any:
    """The same values, through which no gradient goes back.

    `x + stop_gradient(np.sign(x) - x)` is the sign of x with the slope of x itself.
    """
    return x if active.get() is None else elementwise.stop(x)


def constant(array: Any) -> Any:
    """A plain array that traced arrays can index: `constant(class_weights)[y]`."""
    return np.asarray(array) if active.get() is None else lift(array)
