"""Networks that between them have every built-in layer, and data for them."""

import numpy as np

from tests.support import ACTIVATIONS, fit, normal
from xpnn import (
    GRU,
    LSTM,
    ActivationLayer,
    AvgPool2D,
    BatchNorm,
    Conv1D,
    Conv2D,
    Dropout,
    Embedding,
    FCLayer,
    Flatten,
    GlobalAvgPool,
    HoldOutputs,
    LayerNorm,
    MaxPool2D,
    MultiHeadAttention,
    Network,
    PositionEmbedding,
    RandomCrop,
    RandomFlip,
    Rescale,
    Residual,
    Upsample2D,
)

LABELS = np.arange(24) % 3


def dense():
    shared = FCLayer(5, 5)
    activations = [Residual([shared, ActivationLayer(name)]) for name in ACTIVATIONS]
    layers = [FCLayer(4, 5), BatchNorm(5, 1e-3, 0.2), Dropout(0.25), *activations, FCLayer(5, 3)]
    return layers, normal(24, 4)


def rescaled():
    first, last = Rescale(4), HoldOutputs(4, 3)
    first.centre, first.slopes = normal(4), [[1, 2, 3, 0.5]]
    last.limits, last.bounds = [[-1] * 4, [1] * 4], [[-0.5] * 3, [0.5] * 3]
    return [first, FCLayer(4, 3), last], normal(24, 4)


def images():
    layers = [
        Conv2D(2, 3, (3, 2), stride=(1, 2), padding=(1, 0)),
        BatchNorm(3),
        MaxPool2D(2, stride=1),
        Residual(Conv2D(3, 4, 3, padding=1), shortcut=[Conv2D(3, 4, 1)]),
        AvgPool2D((2, 1)),
        Flatten(),
        FCLayer(36, 3),
    ]
    return layers, normal(24, 2, 8, 9)


def augmented():
    layers = [RandomCrop(4, padding=(1, 0)), RandomFlip(), Upsample2D((2, 1))]
    layers += [Conv2D(2, 4, 2, padding="same", dilation=2, groups=2), MaxPool2D(3, 2, padding=1)]
    return [*layers, Flatten(), FCLayer(32, 3)], normal(24, 2, 4, 5)


def signals():
    return [Conv1D(2, 3, 3, padding="causal"), GlobalAvgPool()], normal(24, 6, 2)


def sequences():
    layers = [
        Embedding(7, 4),
        PositionEmbedding(6, 4),
        Residual([LayerNorm(4, 1e-4), MultiHeadAttention(4, 2, causal=True)]),
        MultiHeadAttention(4, 1),
        LSTM(4, 5),
        BatchNorm(5),
        Residual(LSTM(5, 3, last_only=True), [GlobalAvgPool(), FCLayer(5, 3)]),
    ]
    return layers, np.random.default_rng(0).integers(7, size=(24, 5))


def padded():
    layers = [Embedding(4, 3, padding=0), GRU(3, 2, bidirectional=True)]
    layers += [LSTM(4, 2, bidirectional=True), GRU(4, 3, last_only=True)]
    return layers, np.random.default_rng(0).integers(4, size=(24, 5))


KINDS = [dense, rescaled, images, augmented, signals, sequences, padded]


def trained(kind, dtype="float32", compiled=False, **options):
    layers, x = kind()
    net = Network(layers, "cross_entropy", dtype=dtype, seed=3, compiled=compiled, device="cpu")
    fit(net, x, LABELS, 2, 8, **options)
    return net, x
