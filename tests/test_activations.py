import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import (
    ACTIVATIONS,
    ELEMENTWISE,
    Spy,
    assert_close,
    both_dtypes,
    both_paths,
    fit,
    normal,
)
from xpnn import ActivationLayer, Network

pytestmark = pytest.mark.filterwarnings("error")

AT_MINUS_AND_PLUS_1000 = {
    "relu": ([0, 1000], [0, 1]),
    "leaky_relu": ([-10, 1000], [0.01, 1]),
    "tanh": ([-1, 1], [0, 0]),
    "sigmoid": ([0, 1], [0, 0]),
    "elu": ([-1, 1000], [0, 1]),
    "swish": ([0, 1000], [0, 1]),
    "gelu": ([0, 1000], [0, 1]),
    "softplus": ([0, 1000], [0, 1]),
    "softmax": ([0, 1], [0, 0]),
}


def through_a_network(name, x, pull, compiled=True):
    """The output, and the input's gradient where that of the output is `pull`."""
    spy = Spy()
    net = Network([spy, ActivationLayer(name)], dtype=x.dtype, compiled=compiled)
    net.set_loss(lambda y, output: 0.0, lambda y, output: y)
    fit(net, x, pull, 1, len(x), shuffle=False)
    return net.predict(x), spy.errors[0]


@both_dtypes
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_gradients_match_pytorch(torch, dtype, name):
    x, pull = np.linspace(-8, 8, 129, dtype=dtype).reshape(3, 43), normal(3, 43)
    assert 0 in x  # the kinks are included
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    function = getattr(torch.nn.functional, {"swish": "silu"}.get(name, name))
    output = function(leaf, dim=-1) if name == "softmax" else function(leaf)
    output.backward(torch.tensor(pull))
    expected = output.detach().numpy(), leaf.grad.numpy()

    layer = ActivationLayer(name)
    results = [through_a_network(name, x, pull), (layer.forward(x), layer.backward(pull))]
    if name != "softmax":
        slope = getattr(xpnn, f"{name}_deriv")(x)
        results.append((getattr(xpnn, name)(x), slope * pull.astype(dtype)))
    for pair in results:
        for actual, wanted in zip(pair, expected, strict=True):
            assert actual.dtype == dtype
            assert_close(actual, wanted, dtype, roundings=8)


@both_paths
@both_dtypes
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_exact_at_1000(compiled, dtype, name):
    x = np.array([[-1000, 1000]], dtype)
    values, slopes = (np.array([row], dtype) for row in AT_MINUS_AND_PLUS_1000[name])
    assert_array_equal(through_a_network(name, x, np.ones((1, 2)), compiled), (values, slopes))
    with np.errstate(all="raise"):
        assert_array_equal(getattr(xpnn, name)(x), values)
        if name != "softmax":
            assert_array_equal(getattr(xpnn, f"{name}_deriv")(x), slopes)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_deriv_is_the_slope_at_the_same_input(name):
    function, x = getattr(xpnn, name), np.linspace(-6, 6, 40)
    slope = (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
    assert_allclose(getattr(xpnn, f"{name}_deriv")(x), slope, atol=1e-8)


@pytest.mark.parametrize("x", [-3, [-3, -3], np.array([[-3]], np.int8)], ids=repr)
def test_integers_do_not_truncate_the_leak(x):
    assert_allclose(xpnn.leaky_relu(x), np.full(np.shape(x), -0.03), strict=True)
    assert_allclose(xpnn.leaky_relu_deriv(x), np.full(np.shape(x), 0.01), strict=True)
