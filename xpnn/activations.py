"""The activations as plain functions of NumPy or CuPy arrays, each with its derivative."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, as_float_array, get_array_module
from xpnn.backend.padded import Padded, derived
from xpnn_kernels.formulas.activations import ACTIVATIONS

ArrayFunction: TypeAlias = Callable[[Any], Array]


def _pair(name: str) -> tuple[ArrayFunction, ArrayFunction]:
    activation = ACTIVATIONS[name]

    def function(x: Any) -> Array:
        if hasattr(type(x), "activated"):
            return x.activated(name)
        if isinstance(x, Padded):
            return derived(function(np.asarray(x)), [x])
        with np.errstate(over="ignore", under="ignore"):
            x = as_float_array(x, "x")  # NumPy sums a long row accurately only if it is contiguous
            return activation.forward(x.astype(x.dtype, order="C", copy=False))

    def derivative(x: Any) -> Array:
        x = as_float_array(x, "x")
        with np.errstate(over="ignore", under="ignore"):
            at = activation.forward(x) if activation.backward_reads_output else x
            return activation.backward(get_array_module(x).ones_like(x), at)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = activation.forward.__doc__
    derivative.__name__ = derivative.__qualname__ = f"{name}_deriv"
    derivative.__doc__ = f"The slope of `{name}` at x."
    return function, derivative


FUNCTIONS = {name: _pair(name) for name in ACTIVATIONS}

relu, relu_deriv = FUNCTIONS["relu"]
leaky_relu, leaky_relu_deriv = FUNCTIONS["leaky_relu"]
tanh, tanh_deriv = FUNCTIONS["tanh"]
sigmoid, sigmoid_deriv = FUNCTIONS["sigmoid"]
elu, elu_deriv = FUNCTIONS["elu"]
swish, swish_deriv = FUNCTIONS["swish"]
gelu, gelu_deriv = FUNCTIONS["gelu"]
softplus, softplus_deriv = FUNCTIONS["softplus"]
softmax, softmax_deriv = FUNCTIONS["softmax"]  # the second is named only so that it pickles
