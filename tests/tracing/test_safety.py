"""A trace never silently differs from running the code."""

import math
import os
import random
import sys
import time
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import xpnn
from tests.support import fit, normal, regression
from tests.tracing.models import Function, squared
from xpnn import BaseLayer, FCLayer, Network, TracingError
from xpnn_kernels.cpu import library

X, Y = regression(8, 4, 4)
GAIN = 1.0
THIS = sys.modules[__name__]


@dataclass
class Settings:
    gain: float = 1.0

    @property
    def through_property(self):
        return self.gain


def _global_gain():
    return GAIN


def _kept(make, read, write):
    """A way to keep a number: the layer, and how to change it."""

    def build():
        layer = Function(lambda self, x: x * read(self.kept))
        layer.kept = make()
        return layer, partial(write, layer.kept)

    return build


def _attribute():
    layer = Function(lambda self, x: x * math.sqrt(self.gain) ** 2)
    layer.gain = 1.0
    return layer, partial(setattr, layer, "gain")


def _closure():
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    return Function(lambda self, x: x * gain), change


def _class_attribute(hides):
    class Scaled(BaseLayer):
        gain = 1.0

        def forward(self, x):
            return self.scaled(x)

        def scaled(self, x):
            return x * self.gain

    layer = Scaled()
    return layer, partial(setattr, layer if hides else Scaled, "gain")


def _set(key):
    return lambda kept, value: kept.__setitem__(key, value)


def _set_gain(kept, value):
    kept.gain = value


PLACES = {
    "an attribute": _attribute,
    "a closure": _closure,
    "a global": lambda: (Function(lambda s, x: x * _global_gain()), partial(setattr, THIS, "GAIN")),
    "a module": lambda: (Function(lambda s, x: x * THIS.GAIN), partial(setattr, THIS, "GAIN")),
    "a class": partial(_class_attribute, False),
    "over a class's": partial(_class_attribute, True),
    "a list": _kept(lambda: [1.0], lambda kept: kept[-1], list.append),
    "a nested dict": _kept(
        lambda: {"a": [{}]}, lambda k: k["a"][0].get(0, 1.0), lambda k, v: k["a"][0].update({0: v})
    ),
    "an array": _kept(lambda: np.ones(4), lambda kept: np.exp(np.log(kept)), _set(...)),
    "a namespace": _kept(lambda: SimpleNamespace(gain=1.0), lambda kept: kept.gain, _set_gain),
    "a property": _kept(Settings, lambda kept: kept.through_property, _set_gain),
    "by getattr": _kept(Settings, lambda kept: getattr(kept, "ga" + "in"[:]), _set_gain),
    "a series": _kept(lambda: pd.Series({"g": 1.0}), lambda kept: kept["g"], _set("g")),
    "the environment": _kept(
        dict, lambda _: float(os.environ["GAIN"]), lambda _, v: os.environ.update(GAIN=str(v))
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_no_number_is_stale_and_a_new_one_compiles_nothing(place, monkeypatch):
    monkeypatch.setattr(THIS, "GAIN", 1.0)
    monkeypatch.setenv("GAIN", "1")
    layer, change = PLACES[place]()
    net, kernels = Network([layer], squared, dtype="float64"), None
    for gain in (1.0, 3.0, 0.25):
        if kernels is not None:
            change(gain)
        for _ in range(5):
            assert_allclose(net.predict(X), gain * X)
            assert net.step(X, Y) == pytest.approx(np.mean((gain * X - Y) ** 2))
        assert net.evaluate(X, Y) == pytest.approx(fit(net, X, Y).loss[0])
        assert fit(net, X, Y).loss[0] == pytest.approx(np.mean((gain * X - Y) ** 2))
        kernels = kernels or len(library._addresses)
    assert len(library._addresses) == kernels


def test_a_flag_or_a_shape_that_a_callback_changes_takes_effect():
    layer = Function(lambda self, x: -x[:, : self.width] if self.flips else x[:, : self.width])
    layer.flips, layer.width = False, 4
    net = Network([layer], lambda y, out: out.sum(axis=1), dtype="float64")

    def change(net, history):
        layer.flips, layer.width = not layer.flips, layer.width - 1

    expected = [sign * X[:, :width].sum(1).mean() for sign, width in ((1, 4), (-1, 3), (1, 2))]
    assert_allclose(fit(net, X, None, 3, callbacks=[change]).loss, expected)
    assert_array_equal(net.predict(X), -X[:, :1])


GENERATOR, SEEN = np.random.default_rng(0), []


def counting(self, x):
    self.calls += 1
    return x


def keeping(self, x):
    self.last = x
    return x


def appending(self, x):
    SEEN.append(1)
    return x


def assigning(self, x):
    x[:, 0] = 0
    return x


def aliasing(self, x):
    view = x[:, :2]
    x += 1
    return np.tile(view, 2)


UNTRACEABLE = [
    (lambda self, x: x + np.random.normal(size=x.shape), "xpnn.random"),  # noqa: NPY002
    (lambda self, x: x + GENERATOR.normal(), "xpnn.random"),
    (lambda self, x: x if random.random() < 2 else -x, "xpnn.random"),
    (lambda self, x: x if np.random.default_rng().random() < 0.5 else -x, "xpnn.random"),
    (lambda self, x: x * (time.perf_counter_ns() % 10**6), "something new each time"),
    (lambda self, x: x if x.sum() > 0 else -x, "np.where"),
    (lambda self, x: x * max(x.mean(), 1), "np.where"),
    (lambda self, x: x * math.exp(x.mean()), "np's functions"),
    (lambda self, x: x * x[x > -9].mean(), "np.where"),
    (lambda self, x: np.sort(x), "np.sort cannot be traced"),
    (lambda self, x: np.asarray(x), "np.asarray"),
    (lambda self, x: np.sum(x, axis=1, keepdims=True, initial=1) + x, "these arguments"),
    (lambda self, x: x - special.logsumexp(x), "call into scipy"),
    (assigning, "np.concatenate"),
    (aliasing, "changed in place"),
    (keeping, "self.last"),
    (counting, "changes 'calls'"),
    (appending, "changes 'SEEN'"),
]


@pytest.mark.parametrize(("function", "cure"), UNTRACEABLE)
def test_what_cannot_be_traced_is_refused_at_its_line_but_still_predicts(function, cure):
    layer = Function(function)
    layer.calls = 0
    net = Network([FCLayer(4, 4), layer], "mse", seed=0, dtype="float64", compiled=False)
    with pytest.raises(TracingError, match=cure) as caught:
        fit(net, X, Y)
    first = function.__code__.co_firstlineno
    lines = [f'"{__file__}", line {line}:' for line in range(first, first + 4)]
    assert any(line in str(caught.value) for line in lines)
    if "random" not in cure and "each time" not in cure:
        assert_allclose(net.predict(X), function(layer, net.layers[0](X)))


def test_an_untraceable_layer_runs_at_every_prediction():
    def noisy(self, a, b):
        self.calls.append(1)
        return a + GENERATOR.normal(), np.sort(b)

    layer = Function(noisy)
    layer.calls = []
    net = Network([layer], dtype="float64")
    results = [net.predict({"a": X, "b": Y}) for _ in range(6)]
    before = len(layer.calls)
    assert_array_equal(net.predict({"a": X, "b": Y})[1], np.sort(Y))
    assert len(layer.calls) == before + 1
    assert len({result[0][0, 0] for result in results}) == 6


def test_setting_up_on_the_first_call_is_no_side_effect():
    def masked(self, x):
        if not hasattr(self, "mask"):
            self.mask = np.tri(4)
        return x @ self.mask

    net = Network([FCLayer(4, 4), Function(masked)], "mse", seed=0)
    expected = np.mean((X @ net.layers[0].weights @ np.tri(4) - Y) ** 2)
    assert fit(net, X, Y).loss[0] == pytest.approx(expected, rel=1e-5)


def test_in_place_arithmetic_changes_what_it_does_in_numpy():
    def function(self, x):
        same, copied = x, x.copy()
        x *= 2
        assert isinstance(x, np.ndarray)
        return same + copied

    assert_array_equal(Network([Function(function)], dtype="float64").predict(X), 3 * X)


def test_an_array_of_the_trained_weights_is_never_frozen():
    net = Network([FCLayer(4, 4)], seed=0)
    weights = net.layers[0].weights
    net.set_loss(lambda y, out: squared(y, out) + np.sum(weights**2))
    with pytest.raises(TracingError, match="'weights' is an array of the weights"):
        fit(net, X, Y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.ones(3),
        lambda x: x.reshape(3, -1, 5),
        lambda x: x.sum(axis=2),
        lambda x: x[:, 4],
        lambda x: x[:, 0, 0],
        lambda x: x[:, [1, 9]],
        lambda x: x.transpose(0, 0),
        lambda x: np.concatenate([x, x[:, :2]]),
        lambda x: x @ np.ones((3, 2)),
    ],
)
def test_shape_errors_read_like_numpys(function):
    with pytest.raises((ValueError, IndexError)) as expected:
        function(X)
    with pytest.raises(expected.type) as caught:
        Network([Function(lambda self, x: function(x))]).predict(X)
    assert str(caught.value).startswith(str(expected.value).strip())


def test_a_vector_of_targets_is_not_crossed_with_a_column_of_outputs():
    net = Network([FCLayer(4, 1)], lambda y, out: ((out - y) ** 2).mean())
    with pytest.raises(TracingError, match="pairs each target with every output"):
        fit(net, X, Y[:, 0])


def test_whole_numbers_that_float32_would_round_are_refused():
    net = Network([Function(lambda self, ids: ids % 10)])
    assert net.predict({"ids": np.array([2**24 - 3])}) == 3
    with pytest.raises(ValueError, match=r"x\['ids'\] must be within"):
        net.predict({"ids": np.array([2**24 + 1])})


def test_a_layer_that_looks_across_the_batch_sees_only_real_rows():
    x = normal(37, 4)
    net = Network([Function(lambda self, x: x - x.mean(axis=0))], dtype="float64")
    assert_allclose(net.predict(x), x - x.mean(axis=0))
    assert xpnn.stop_gradient(x) is x
