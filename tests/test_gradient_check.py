import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import (
    ACTIVATIONS,
    DeclaredDense,
    TextbookDense,
    arrays_of,
    both_paths,
    fit,
    normal,
    slopes,
    weights_of,
)
from xpnn import (
    SGD,
    ActivationLayer,
    BatchNorm,
    Conv2D,
    Dropout,
    FCLayer,
    Flatten,
    Network,
    Residual,
    check_gradients,
)

LAYERS = {
    **{name: lambda name=name: ActivationLayer(name) for name in ACTIVATIONS},
    "own activation": lambda: ActivationLayer(np.sin, np.cos),
    "dense": lambda: FCLayer(5, 5),
    "dropout": lambda: Dropout(0.4),
    "flatten": Flatten,
}


@pytest.mark.parametrize("shape", [(1, 5), (7, 5), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_passes_alone(name, shape):
    assert check_gradients(LAYERS[name](), normal(*shape)) is True


@both_paths
@pytest.mark.parametrize("shape", [(1, 3), (7, 3), (2, 4, 3)], ids=str)
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "dropout"])
def test_a_step_follows_the_numerical_gradient(compiled, name, shape):
    width = 20 if name == "flatten" and len(shape) == 3 else 5
    layers = [FCLayer(3, 5), LAYERS[name](), FCLayer(width, 2)]
    net = Network(layers, "mse", dtype="float64", seed=0, compiled=compiled)
    x = normal(*shape)
    y = normal(*net.predict(x).shape, seed=1)
    expected = [slopes(lambda: np.mean((net.predict(x) - y) ** 2), a) for a in arrays_of(net)]
    before = weights_of(net)
    fit(net, x, y, 1, len(x), optimizer=SGD(1))
    assert_allclose(before - weights_of(net), np.concatenate(expected, axis=None), atol=1e-8)


@pytest.mark.parametrize("kind", [TextbookDense, DeclaredDense])
def test_a_users_layer_passes_and_is_left_as_it_was(kind):
    layer, x = kind(normal(5, 3)), normal(4, 5)
    assert check_gradients(layer, x)
    assert_array_equal(layer.weights, normal(5, 3))
    assert_array_equal(x, normal(4, 5))


@pytest.mark.parametrize("factor", [1.001, -1, 0, np.nan])
@pytest.mark.parametrize("culprit", ["the input", "weights", "bias"])
def test_a_wrong_gradient_is_caught_and_named(culprit, factor):
    class Wrong(DeclaredDense):
        def backward(self, output_error, lr=None):
            result = super().backward(output_error)
            (result if culprit == "the input" else self.gradients[culprit])[...] *= factor
            return result

    with pytest.raises(AssertionError, match=f"gradient of {culprit}"):
        check_gradients(Wrong(normal(5, 3)), normal(4, 5))


def test_a_derivative_that_expects_the_output_is_caught():
    with pytest.raises(AssertionError, match="finite differences"):
        check_gradients(ActivationLayer(np.tanh, lambda y: 1 - y**2), normal(4, 5))


def test_a_gradient_that_is_truly_zero_passes():
    """Batch norm cancels the bias before it."""
    block = Residual([Conv2D(7, 7, 3, padding=1), BatchNorm(7)])
    assert check_gradients(block, np.random.default_rng(0).normal(size=(3, 7, 6, 6)))
