"""Single kernels on the workloads' shapes, on one thread, fused against unfused.

Each timing is one run of a plan; `extra_info` has its number of steps.
"""

from unittest import mock

import numpy as np
import pytest

from xpnn.backend.fusion import FusedMatmul, fuse
from xpnn.backend.operations import Copy, Lookup, ScatterAdd, SumColumns
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder
from xpnn.backend.spatial import FoldMatmul, PatchMatmul, Pool, Unpool
from xpnn.backend.views import Window
from xpnn_kernels.formulas import activations, normalisation, sequences, updates

STEPS = 10


class Recording(Recorder):
    def __init__(self):
        super().__init__(np, np.dtype(np.float32), training=True, steps=STEPS)
        self.random, self.outputs = np.random.default_rng(0), []

    def noise(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32))

    def output(self, *shape):
        self.outputs.append(np.zeros(shape, self.dtype))
        return self.view(self.outputs[-1])


def dense(ops, rows, inputs, outputs, activation):
    product = ops.matmul(ops.noise(rows, inputs), ops.noise(inputs, outputs), ops.noise(outputs))
    ops.map(activation, product, out=[ops.output(rows, outputs)])


def dense_update(ops, rows, inputs, outputs):
    gradient = ops.matmul(ops.noise(rows, inputs).T, ops.noise(rows, outputs))
    weights = ops.output(inputs, outputs)
    ops.map(updates.sgd, gradient, weights, per_row=[ops.scalar(1e-3)], out=[weights])


def patches_of(ops, side, channels, kernel):
    """Of a batch of 64, with their count and length."""
    patches = Window((kernel, kernel), (1, 1)).patches(ops.noise(64, side, side, channels))
    return patches, 64 * (side - kernel + 1) ** 2, channels * kernel**2


def convolution(ops, side, channels, kernel, filters):
    patches, rows, depth = patches_of(ops, side, channels, kernel)
    product = ops.empty((rows, filters))
    ops.emit(PatchMatmul(patches, ops.noise(depth, filters), ops.noise(1, filters), product))
    ops.map(activations.relu, product, out=[ops.output(rows, filters)])


def convolution_weights(ops, side, channels, kernel, filters):
    patches, rows, depth = patches_of(ops, side, channels, kernel)
    swapped = patches.transpose(3, 4, 5, 0, 1, 2)
    ops.emit(PatchMatmul(swapped, ops.noise(rows, filters), None, ops.output(depth, filters)))


def convolution_input(ops, side, channels, kernel, filters):
    _, rows, depth = patches_of(ops, side, channels, kernel)
    window, out = Window((kernel, kernel), (1, 1)), ops.output(64, side, side, channels)
    ops.emit(FoldMatmul(ops.noise(rows, filters), ops.noise(depth, filters).T, window, out))


def attention(ops, length, width):
    scores = ops.batched_matmul(ops.noise(32, 4, length, width), ops.noise(32, 4, width, length))
    steps = np.arange(length)
    per_row = [ops.constant(np.tile(steps, 32 * 4)[:, None]), ops.scalar(width**-0.5)]
    out = ops.output(*scores.shape)
    ops.map(sequences.attend, scores, ops.constant(steps), per_row=per_row, out=[out])


def max_pool_both_ways(ops, side, channels):
    images, pooled = (64, side, side, channels), (64, side // 2, side // 2, channels)
    ops.emit(pool := Pool(ops.noise(*images), Window((2, 2), (2, 2)), True, ops.output(*pooled)))
    ops.emit(Unpool(pool, ops.noise(*pooled), ops.output(*images)))


def embedding_both_ways(ops, rows, count, width):
    tokens = ops.constant(ops.random.integers(count, size=(rows, 1)))
    ops.emit(Lookup(ops.noise(count, width), tokens, ops.output(rows, width)))
    ops.emit(ScatterAdd(ops.noise(rows, width), tokens, ops.output(count, width)))


def batch_norm_sums(ops, rows, channels):
    inputs = tuple(ops.noise(count, channels) for count in (rows, rows, 1, 1))
    sums = ops.output(1, channels), ops.output(1, channels)
    ops.emit(SumColumns(normalisation.gain_terms, inputs, (), sums))


def flatten(ops, side, channels):
    images = ops.noise(64, side, side, channels).transpose(0, 3, 1, 2)
    ops.emit(Copy(images, ops.output(*images.shape)))


FUSABLE = {
    "online dense": (dense, 1, 784, 100, activations.tanh),
    "online update": (dense_update, 1, 784, 100),
    "tabular dense": (dense, 32, 64, 64, activations.relu),
    "default dense": (dense, 200, 784, 100, activations.relu),
    "medium update": (dense_update, 128, 784, 256),
    "wide dense": (dense, 512, 1024, 1024, activations.relu),
    "lenet first convolution": (convolution, 28, 1, 5, 6),
    "lenet second convolution": (convolution, 12, 6, 5, 16),
    "resnet convolution": (convolution, 30, 16, 3, 16),
    "transformer feed-forward": (dense, 2048, 64, 256, activations.gelu),
    "transformer attention": (attention, 64, 16),
    "lstm gates": (dense, 32, 128, 512, activations.sigmoid),
}
SINGLE = {
    "lenet weights' gradient": (convolution_weights, 28, 1, 5, 6),
    "lenet input's gradient": (convolution_input, 12, 6, 5, 16),
    "lenet pool": (max_pool_both_ways, 24, 6),
    "lenet flatten": (flatten, 4, 16),
    "resnet weights' gradient": (convolution_weights, 30, 16, 3, 16),
    "resnet input's gradient": (convolution_input, 30, 16, 3, 16),
    "resnet batch norm": (batch_norm_sums, 64 * 28 * 28, 16),
    "transformer embedding": (embedding_both_ways, 2048, 65, 64),
}


def prepared(case, compiled=True):
    record, *sizes = case
    record(ops := Recording(), *sizes)
    plan = Plan(ops.operations, compiled)
    plan.prepare({}, 1)
    return ops, plan


def measure(benchmark, name, case):
    (ops, plan), (expected, reference) = prepared(case), prepared(case, compiled=False)
    plan.run(1)
    reference.run(1)
    for actual, wanted in zip(ops.outputs, expected.outputs, strict=True):
        assert np.abs(actual - wanted).max() <= 1e-4 * np.abs(wanted).max()
    benchmark.group = name
    benchmark.extra_info.update(steps=STEPS)
    benchmark(plan.run, STEPS)
    return ops.operations


@pytest.mark.parametrize("rewrite", [fuse, list], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", FUSABLE)
def test_product_and_formula(benchmark, name, rewrite):
    with (
        mock.patch("xpnn.backend.plan.useful_threads", return_value=1),
        mock.patch("xpnn.backend.plan.fuse", rewrite),
    ):
        operations = measure(benchmark, name, FUSABLE[name])
    assert isinstance(fuse(operations)[-1], FusedMatmul)


@pytest.mark.parametrize("name", SINGLE)
def test_kernel(benchmark, name):
    with mock.patch("xpnn.backend.plan.useful_threads", return_value=1):
        measure(benchmark, name, SINGLE[name])
