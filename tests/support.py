"""What the engine's tests share. All use of the engine's insides to run kernels is here."""

import contextlib
import errno
import os
import subprocess
import sys
import textwrap
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from xpnn import ActivationLayer, BaseLayer, Dropout, FCLayer, Network
from xpnn.backend.operations import Matmul, Source
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder

ROOT = Path(__file__).parents[1]
DTYPES = ["float32", "float64"]
ELEMENTWISE = ["relu", "leaky_relu", "tanh", "sigmoid", "elu", "swish", "gelu", "softplus"]
ACTIVATIONS = [*ELEMENTWISE, "softmax"]
LOSSES = ["mse", "mae", "huber", "poisson", "cross_entropy", "binary_cross_entropy"]

WITHOUT_BLAS = """
    import threadpoolctl
    for kind in threadpoolctl.LibController.__subclasses__():
        kind.filename_prefixes = ()
"""
"""Code that comes first in a process where threadpoolctl must find no library, as on a Mac."""

both_dtypes = pytest.mark.parametrize("dtype", DTYPES)
both_paths = pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "reference"])


def assert_close(actual, expected, dtype, roundings=32):
    """Equal to within so many roundings of the largest expected element."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    limit = roundings * np.finfo(dtype).eps * np.abs(expected).max()
    assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def regression(rows=50, inputs=4, outputs=2):
    x = normal(rows, inputs)
    return x, np.tanh(x @ normal(inputs, outputs, seed=1))


def targets_for(loss, *shape):
    random = np.random.default_rng(2)
    if loss == "cross_entropy":
        return random.integers(shape[-1], size=shape[:-1])
    if loss == "binary_cross_entropy":
        return random.random(shape)
    return random.poisson(2, shape) if loss == "poisson" else 2 * random.normal(size=shape)


def mlp(*widths, activation="tanh", dropout=0, loss="mse", seed=0, **options):
    """The last layer is linear."""
    layers = []
    for inputs, outputs in pairwise(widths or (4, 7, 2)):
        if layers:
            layers += [ActivationLayer(activation), *([Dropout(dropout)] if dropout else [])]
        layers.append(FCLayer(inputs, outputs))
    return Network(layers, loss, seed=seed, **options)


def identity(width):
    layer = FCLayer(width, width)
    layer.weights = np.eye(width)
    return layer


def fit(net, x, y=None, epochs=2, batch_size=16, **options):
    return net.fit(x, y, epochs, batch_size, verbose=False, **options)


def arrays_of(net):
    """The live arrays of the declared parameters."""
    return [p.value for layer in net.layers for p in layer.named_parameters().values()]


def weights_of(net):
    """A copy of all of them, as one vector."""
    return np.concatenate([array.ravel() for array in arrays_of(net)])


def assert_same_weights(net, other):
    assert np.isfinite(weights_of(net)).all()
    assert_array_equal(weights_of(net), weights_of(other), strict=True)


def slopes(function, array, step=1e-6):
    """Central differences of `function()` by each element of `array`, which is edited in place."""
    result = np.empty(array.shape)
    for index in np.ndindex(array.shape):
        original, ends = array[index], []
        for shift in (step, -step):
            array[index] = original + shift
            ends.append(function())
        array[index] = original
        result[index] = (ends[0] - ends[1]) / (2 * step)
    return result


class Spy(BaseLayer):
    """Passes everything through, and keeps what it sees in training."""

    def __init__(self):
        self.inputs, self.errors, self.rates = [], [], []

    def forward(self, x):
        if self.training:
            self.inputs.append(x.copy())
        return x

    def backward(self, output_error, lr=None):
        self.errors.append(output_error.copy())
        self.rates.append(lr)
        return output_error


class TextbookDense(BaseLayer):
    """A dense layer as courses write it: it declares nothing, and takes its own step."""

    def __init__(self, weights):
        self.weights, self.bias = np.array(weights), np.zeros((1, len(weights[0])))

    def forward(self, x):
        self.input = x
        return x @ self.weights + self.bias

    def backward(self, output_error, lr):
        input_error = output_error @ self.weights.T
        self.weights -= lr * self.input.T @ output_error
        self.bias = self.bias - lr * output_error.sum(axis=0)
        return input_error


class DeclaredDense(BaseLayer):
    def __init__(self, weights):
        self.add_parameter("weights", weights)
        self.add_parameter("bias", np.zeros(len(weights[0])))

    def forward(self, x):
        self.input = x
        return x @ self.weights + self.bias

    def backward(self, output_error, lr=None):
        self.gradients["weights"] = self.input.T @ output_error
        self.gradients["bias"] = output_error.sum(axis=0)
        return output_error @ self.weights.T


class Holder(BaseLayer):
    """Calls the layers that it holds, one after another."""

    def __init__(self, layers):
        self.inner = layers

    def forward(self, x):
        for layer in self.inner:
            x = layer.forward(x)
        return x

    def backward(self, output_error, lr=None):
        for layer in reversed(self.inner):
            output_error = layer.backward(output_error, lr)
        return output_error


def run_python(code, **environment):
    """Run `code` in a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def held_open(path):
    """A reader that keeps the file from being replaced. Other systems are made to obey it too."""
    replace = os.replace

    def refuse(source, target):
        if not reader.closed and os.path.abspath(target) == os.path.abspath(path):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    with open(path, "rb") as reader, mock.patch("os.replace", refuse):
        yield reader


@contextlib.contextmanager
def in_parts(parts):
    """Steps recorded and run inside are split this many ways, whatever their size and the cores."""
    with (  # not by a Mock, whose lock a forked child could find held
        mock.patch("xpnn.backend.plan.useful_threads", lambda operations: parts),  # noqa: PT008
        mock.patch("xpnn.runtime.compiled.thread_limit", lambda: parts),  # noqa: PT008
    ):
        yield


class Rig:
    """Records operations on fenced arrays, and checks that running them writes nothing else.

    Fences and the arena hold NaN, so that a stray read spoils the result.
    """

    FENCE = 67

    def __init__(self, dtype, steps=1):
        self.ops = Recorder(np, np.dtype(dtype), True, steps)
        self._data, self._fenced = {}, []

    def _place(self, values, gap, writable):
        rows, cols = values.shape
        inner = slice(self.FENCE, -self.FENCE)
        memory = np.full(rows * (cols + gap) + 2 * self.FENCE, np.nan, self.ops.dtype)
        array = memory[inner].reshape(rows, -1)[:, :cols]
        array[...] = values
        fixed = np.ones(memory.shape, bool)
        fixed[inner].reshape(rows, -1)[:, :cols] = not writable
        self._fenced.append((memory, fixed, memory[fixed].tobytes()))
        return self.ops.view(memory)[inner].reshape(rows, -1)[:, :cols], array

    def input(self, values, gap=0, transposed=False):
        """A tensor with `gap` unused elements after each row, or column if it is transposed."""
        tensor, _ = self._place(values.T if transposed else values, gap, writable=False)
        return tensor.T if transposed else tensor

    def output(self, shape, gap=0, start=np.nan):
        """A tensor, and the array in which to read it after the run."""
        return self._place(np.broadcast_to(start, shape), gap, writable=True)

    def matmul_into(self, out, a, b, bias=None):
        self.ops.emit(Matmul(a, b, bias, out))

    def gather(self, data, indices):
        """`indices` has a row for each step."""
        source = Source(data.dtype, data.shape[1])
        self._data[source] = data
        table, tensor = self.ops.table((indices.shape[1], 1), np.int64)
        table[..., 0] = indices
        return self.ops.gather(source, tensor)

    def prepared(self, parts=1, compiled=True):
        with in_parts(parts):
            plan = Plan(self.ops.operations, compiled)
        plan.arena.fill(0xFF)
        plan.prepare(self._data, parts)
        return plan

    def run(self, parts=1, compiled=True):
        plan = self.prepared(parts, compiled)
        plan.run(self.ops.steps)
        for memory, fixed, before in self._fenced:
            assert memory[fixed].tobytes() == before, "an input or a fence was written"
        for operation in self.ops.operations + plan.operations:
            for buffer in (value.buffer for value in operation.writes):
                if buffer.is_temporary and buffer.storage is not None:
                    buffer.storage.view(np.uint8).fill(0xFF)
        assert (plan.arena == 0xFF).all(), "the arena was written between its temporaries"
