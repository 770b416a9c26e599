"""Temporaries share memory, and formulas are chained, with no change to any result."""

from unittest import mock

import numpy as np
import pytest

from tests.support import assert_close, fit, in_parts, normal, weights_of
from xpnn import (
    LSTM,
    SGD,
    ActivationLayer,
    BatchNorm,
    Conv2D,
    Dropout,
    FCLayer,
    GlobalAvgPool,
    LayerNorm,
    MultiHeadAttention,
    Network,
    Residual,
)
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder
from xpnn_kernels.formulas import activations, arithmetic


def images():
    def half():
        return [Conv2D(4, 4, 3, padding=1), BatchNorm(4), ActivationLayer("relu")]

    blocks = [Residual([*half(), Residual(half())]), ActivationLayer("relu"), Dropout(0.1)]
    return [*half(), *blocks, GlobalAvgPool(), FCLayer(4, 2)], (4, 6, 6)


def sequences():
    attend = Residual([LayerNorm(8), MultiHeadAttention(8, 2, causal=True)])
    mix = Residual([FCLayer(8, 8), ActivationLayer("swish"), Dropout(0.1), FCLayer(8, 8)])
    return [attend, mix, LSTM(8, 8), LSTM(8, 8, last_only=True), FCLayer(8, 2)], (8, 8)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("build", [images, sequences])
def test_sharing_every_temporary_changes_nothing(build, parts):
    results = []
    for compiled in (True, False):
        layers, shape = build()
        net = Network(layers, "mse", dtype="float64", seed=0, compiled=compiled)
        x, y = normal(21, *shape), normal(21, 2, seed=1)
        with mock.patch("xpnn.backend.arena._LEAST_REUSED_BYTES", 0), in_parts(parts):
            fit(net, x, y, 3, 8, optimizer=SGD(0.05))
            results.append((weights_of(net), net.predict(x)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, "float64", roundings=1000)


def test_a_deep_prediction_needs_no_more_memory_than_a_shallow_one():
    def arena(depth):
        ops = Recorder(np, np.dtype("float32"), training=False)
        x, weights = ops.constant(np.ones((200, 100))), ops.constant(np.eye(100))
        for _ in range(depth):
            x = ops.map(activations.relu, ops.matmul(x, weights))
        ops.map(arithmetic.add, x, x, out=[ops.zeros(x.shape)])
        return Plan(ops.operations, compiled=True).arena.size

    assert arena(30) == arena(3)
