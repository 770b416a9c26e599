"""Tiny networks that between them use every layer, and the comparison with the CPU."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import xpnn
from tests.support import ACTIVATIONS, fit, normal, targets_for
from xpnn import ActivationLayer, FCLayer
from xpnn.backend.arrays import to_host
from xpnn.layers.tree import parameters_of


class Case(NamedTuple):
    layers: object
    """Makes them anew."""
    x: np.ndarray
    outputs: tuple
    loss: str = "mse"
    optimizer: object = xpnn.SGD(0.05)

    @property
    def y(self):
        return targets_for(self.loss, len(self.x), *self.outputs)

    def network(self, device, **options):
        return xpnn.Network(self.layers(), self.loss, device=device, seed=0, **options)


def dense(activation="tanh", inputs=3, hidden=5, outputs=2):
    return lambda: [FCLayer(inputs, hidden), ActivationLayer(activation), FCLayer(hidden, outputs)]


def every_activation():
    return [
        FCLayer(3, 4),
        *map(ActivationLayer, reversed(ACTIVATIONS)),
        xpnn.Dropout(0.3),
        FCLayer(4, 2),
    ]


def convolutions():
    return [
        xpnn.Conv2D(2, 2, (2, 3), padding=1),
        xpnn.MaxPool2D(2, stride=1),
        xpnn.Conv2D(2, 3, 2, stride=(2, 1), padding=(1, 0)),
        ActivationLayer("tanh"),
        xpnn.AvgPool2D((2, 1), stride=1),
        xpnn.Flatten(),
        FCLayer(3, 2),
    ]


def normalised_images():
    return [xpnn.BatchNorm(2), xpnn.Residual([xpnn.Conv2D(2, 2, 1)]), xpnn.GlobalAvgPool()]


def transformer():
    attention = xpnn.Residual([xpnn.LayerNorm(4), xpnn.MultiHeadAttention(4, 2, causal=True)])
    return [xpnn.Embedding(5, 4), xpnn.PositionEmbedding(4, 4), attention]


def recurrent():
    return [xpnn.LSTM(2, 2, last_only=True)]


ROWS = normal(3, 3)
IMAGES = normal(3, 2, 3, 3)
LAYERS = {
    "dense": Case(dense(), ROWS, (2,), "cross_entropy", xpnn.Adam(0.01)),
    "activations": Case(every_activation, ROWS, (2,), "huber"),
    "convolutions": Case(convolutions, IMAGES, (2,)),
    "normalised images": Case(normalised_images, IMAGES, (2,), "binary_cross_entropy"),
    "transformer": Case(
        transformer, np.array([[0, 4, 4], [2, 0, 1], [4, 1, 1]]), (3, 4), "cross_entropy"
    ),
    "recurrent": Case(recurrent, normal(3, 3, 2), (2,), "mae"),
}


def host_weights(net):
    return np.concatenate([to_host(p.value).ravel() for p in parameters_of(net.layers)])


def assert_trains_as_on_the_cpu(
    case, epochs=2, batch_size=3, tolerance=1e-4, fit_options=(), predicts=True, **options
):
    """Returns the GPU's network."""
    reference = {key: value for key, value in options.items() if key == "dtype"}
    nets = case.network("cuda", **options), case.network("cpu", compiled=False, **reference)
    start = host_weights(nets[1])
    settings = dict(fit_options, optimizer=case.optimizer)
    gpu, cpu = (fit(net, case.x, case.y, epochs, batch_size, **settings) for net in nets)
    for name, curve in cpu.curves.items():
        assert_allclose(gpu[name], curve, rtol=tolerance, equal_nan=False)
    assert_allclose(*map(host_weights, nets), rtol=0, atol=tolerance, equal_nan=False)
    assert np.abs(host_weights(nets[0]) - start).max() > 10 * tolerance
    if predicts:
        assert_allclose(*(net.predict(case.x) for net in nets), rtol=tolerance, atol=tolerance)
    return nets[0]
