"""The product that skips zeros, through a layer, against the reference operations."""

import numpy as np
import pytest

from xpnn import SGD, ActivationLayer, FCLayer, Network
from xpnn.estimators.mlp.model import ThinFCLayer


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("batch", "inputs", "width"),
    [(1, 5, 3), (2, 1, 1), (7, 64, 17), (65, 129, 100), (200, 700, 150), (1100, 3, 2)],
)
def test_training_follows_the_reference(batch, inputs, width, dtype):
    random = np.random.default_rng(0)
    x = random.normal(size=(2 * batch + 3, inputs))
    x[1:] *= random.random(x[1:].shape) < 0.1
    y, results = random.normal(size=(len(x), 2)), []
    for first, compiled in ((ThinFCLayer, True), (FCLayer, False)):
        layers = [first(inputs, width), ActivationLayer("tanh"), FCLayer(width, 2)]
        net = Network(layers, "mse", device="cpu", dtype=dtype, seed=0, compiled=compiled)
        net.fit(x, y, 2, batch, optimizer=SGD(0.05, momentum=0.5), verbose=False)
        results.append([layers[0].weights, net.predict(x)])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=200 * np.finfo(dtype).eps)
