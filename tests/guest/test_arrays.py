"""The forms of array that tests/data/test_samples.py leaves, through every call that takes one."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_same_weights, fit, identity, mlp
from xpnn import BaseLayer, Network

X = np.random.default_rng(0).integers(0, 2, (20, 4)).astype(np.float32)


def unaligned(array):
    return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


def matrix(array):
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        return np.matrix(array)


DTYPES = ["?", "i1", "i2", "i4", "u2", "u4", "u8", "g", ">i2", ">f8"]
FORMS = {
    **{name: lambda array, name=name: array.astype(name) for name in DTYPES},
    **{form.__name__: form for form in (unaligned, field_of_records, matrix, memoryview)},
    "tuples": lambda array: tuple(map(tuple, array.tolist())),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_gives_the_results_of_a_clean_array(name):
    held, net, expected = FORMS[name](X), mlp(4, 7, 4), mlp(4, 7, 4)
    assert fit(net, held, held).loss == fit(expected, X, X).loss
    assert_same_weights(net, expected)
    assert net.evaluate(held, held) == expected.evaluate(X, X)
    for _ in range(5):  # repeated calls take a shorter path
        assert_array_equal(net.predict(held), expected.predict(X), strict=True)


def test_one_row_broadcast_to_many():
    held, net, expected = np.broadcast_to(X[0], X.shape), mlp(4, 4), mlp(4, 4)
    assert fit(net, held, X).loss == fit(expected, held.copy(), X).loss


class Scribbler(BaseLayer):
    def forward(self, x):
        x += 1
        return x

    def backward(self, error, lr=None):
        return error


def test_a_users_code_that_works_in_place_cannot_reach_the_data():
    def metric(y, predictions):
        y *= 0
        return 0

    x, y, net = X.copy(), X.copy(), Network([Scribbler(), identity(4)], "mse")
    fit(net, x, y, validation=(x, y), metrics=[metric])
    fit(net, [(x, y)], metrics=[metric])
    net.predict(x)
    assert_array_equal([x, y], [X, X])


@pytest.mark.parametrize("layers", [lambda: [identity(4)], lambda: [Scribbler()]])
def test_no_later_call_overwrites_an_answer(layers):
    net = Network([*layers(), identity(4)], "mse")
    answers = [net.predict(X + shift) for shift in range(8)]
    copies = np.array(answers)
    fit(net, X, -X)
    net.predict(X)
    assert_array_equal(answers, copies)
    assert not any(np.shares_memory(answers[-1], other) for other in (X, *answers[:-1]))
