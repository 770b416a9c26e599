import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, both_dtypes, fit, mlp, normal, regression
from xpnn import ActivationLayer


@both_dtypes
def test_any_number_of_rows_through_one_network(dtype):
    net = mlp(dtype=dtype)
    first, _, last = net.layers
    for rows in (1, 2, 3, 17, 255, 256, 257, 1025, 70_001, *range(30, 60), 1):
        x, y = regression(rows)
        expected = np.tanh(x @ first.weights) @ last.weights
        assert net.predict(x).dtype == dtype
        assert_close(net.predict(x), expected, dtype)
        assert_close(net.evaluate(x, y), np.mean((expected - y) ** 2), dtype)


def test_a_prediction_is_not_overwritten_by_the_next():
    net = mlp()
    first = net.predict(normal(8, 4))
    kept = first.copy()
    net.predict(normal(8, 4, seed=1))
    assert_array_equal(first, kept)


@pytest.mark.parametrize(
    ("width", "shape", "expected"),
    [
        (1, (5,), (5, 2)),
        (4, (5, 1, 4), (5, 1, 2)),
        (6, (5, 2, 3), (5, 2)),
        (6, (5, 1, 2, 3), (5, 2)),
    ],
)
def test_numbers_textbook_rows_and_images_are_samples(width, shape, expected):
    net, x = mlp(width, 2), normal(*shape)
    assert_array_equal(net.predict(x), net.predict(x.reshape(5, width)).reshape(expected))


def often_asked(x, **options):
    """A shape that comes often is answered by a shorter path."""
    net = mlp(**options)
    for _ in range(5):
        net.predict(x)
    return net


@both_dtypes
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 4), (11, 4), (2, 1, 4), (2, 3, 4)], ids=str)
def test_repeated_small_calls_give_the_first_calls_answers(dtype, source, shape):
    inputs = normal(6, *shape).astype(source, order="F")
    net = often_asked(inputs[0], dtype=dtype, dropout=0.5)
    answers = [net.predict(x) for x in inputs]
    assert_array_equal(answers, [mlp(dtype=dtype).predict(x) for x in inputs], strict=True)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e39])
def test_repeated_small_calls_still_refuse_bad_rows(bad):
    x = normal(3, 4)
    net = often_asked(x)
    x[2, 3] = bad
    with pytest.raises(ValueError, match="row 2"):
        net.predict(x)
    assert_array_equal(net.predict(normal(3, 4)), mlp().predict(normal(3, 4)))


CHANGES = {
    "fit": lambda net: fit(net, *regression()),
    "assign": lambda net: setattr(net.layers[0], "bias", np.ones(7)),
    "edit": lambda net: net.layers[0].bias.fill(1),
    "add": lambda net: net.add_layer(ActivationLayer(np.sin, np.cos)),
    "remove": lambda net: net.layers.pop(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_repeated_small_calls_see_every_change(change):
    x = normal(3, 4)
    net, expected = often_asked(x), mlp()
    for each in (net, expected):
        CHANGES[change](each)
    assert_array_equal([net.predict(x) for _ in range(5)], [expected.predict(x)] * 5)
