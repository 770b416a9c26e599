import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, both_dtypes, fit, in_parts, mlp, normal, regression
from xpnn import ActivationLayer, BaseLayer, FCLayer, Network, Residual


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


LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "every other row": lambda x: np.repeat(x, 2, axis=0)[::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "part of wider rows": lambda x: np.hstack([x, np.full_like(x, np.nan)])[:, : x.shape[1]],
}


@both_dtypes
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("kept", [0.2, 1])
def test_rows_are_read_in_place_whatever_their_layout(dtype, parts, kept):
    net = Network([FCLayer(150, 100), ActivationLayer("tanh")], dtype=dtype, seed=0)
    x = (normal(901, 150) * (np.random.default_rng(1).random((901, 150)) < kept)).astype(dtype)
    with in_parts(parts):
        answers = [net.predict(layout(x)) for layout in (*LAYOUTS.values(), LAYOUTS["rows"])]
    assert_close(answers[0], np.tanh(x.astype(float) @ net.layers[0].weights), dtype)
    assert_array_equal(answers, [answers[0]] * len(answers))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("weight", [0, 1, -1])
@pytest.mark.parametrize("front", [None, "tanh"])
def test_a_bad_value_is_refused_even_where_the_layers_would_hide_it(bad, weight, front):
    dense = FCLayer(70, 64)
    net = Network([*([ActivationLayer(front)] if front else []), dense, ActivationLayer("tanh")])
    dense.weights[...] = weight
    x = np.zeros((1000, 70), np.float32)
    x[777, 66] = bad
    with pytest.raises(ValueError, match="row 777"):
        net.predict(x)


@pytest.mark.parametrize("path", ["layers", "shortcut"])
@pytest.mark.parametrize("edit", ["append", "pop"])
def test_repeated_small_calls_see_an_edit_inside_a_block(path, edit):
    inner, extra = Residual([], shortcut=[]), ActivationLayer("tanh")
    net, x = Network([Residual([inner])], dtype="float64"), normal(3, 4)
    if edit == "pop":
        getattr(inner, path).append(extra)
    for _ in range(5):
        net.predict(x)
    getattr(inner, path).append(extra) if edit == "append" else getattr(inner, path).pop()
    assert_close(net.predict(x), 2 * x + np.tanh(x) if edit == "append" else 3 * x, "float64")


def test_repeated_small_calls_see_a_layer_move_to_the_shortcut():
    block, x = Residual([ActivationLayer("relu"), ActivationLayer("tanh")]), normal(3, 4)
    net = Network([block], dtype="float64")
    for _ in range(5):
        net.predict(x)
    block.shortcut.append(block.layers.pop())
    assert_close(net.predict(x), np.maximum(x, 0) + np.tanh(x), "float64")


def test_repeated_small_calls_still_refuse_an_index_out_of_bounds():
    class Pick(BaseLayer):
        def __init__(self):
            self.add_parameter("table", [10, 20, 30])

        def forward(self, x):
            return self.table[x]

    net = Network([Pick()])
    for _ in range(2):
        assert [net.predict(np.array([[n % 3]])).item() for n in range(6)] == [10, 20, 30] * 2
        with pytest.raises(IndexError):
            net.predict(np.array([[3]]))
