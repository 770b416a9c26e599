"""Sources of batches train as the same batches do when `fit` is given them one by one."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.support import assert_close, assert_same_weights, fit, mlp, regression
from xpnn.runtime.compiled import CompiledCall

X, Y = regression(700)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 700, 8)]


class Source:
    def __iter__(self):
        return iter(BATCHES)


def one_buffer_refilled():
    x, y = np.empty((8, 4)), np.empty((8, 2))
    for some_x, some_y in BATCHES:
        count = len(some_x)
        x[:count], y[:count] = some_x, some_y
        yield x[:count], y[:count]


def changing_forms():
    forms = [np.asarray, np.asarray, np.ndarray.tolist, sparse.csr_array, np.float32]
    return ([forms[number % 5](x), y] for number, (x, y) in enumerate(BATCHES))


@pytest.mark.parametrize("source", [BATCHES, Source(), one_buffer_refilled, changing_forms])
def test_it_trains_as_the_arrays_do(source):
    net, expected = mlp(dropout=0.2), mlp(dropout=0.2)
    history = fit(net, source, validation=source, metrics=["r2"])
    wanted = fit(expected, X, Y, 2, 8, shuffle=False, validation=(X, Y), metrics=["r2"])
    assert_same_weights(net, expected)
    for name, curve in wanted.curves.items():
        assert_close(history[name], curve, "float32")
    assert_close(net.evaluate(source), expected.evaluate(X, Y), "float32")


def test_batches_of_any_sizes_keep_their_bounds():
    cuts = np.cumsum([3, 3, 1, 9, 9, 9, 3])
    batches = list(zip(np.split(X, cuts), np.split(Y, cuts), strict=True))
    net, expected = mlp(), mlp()
    fit(net, batches, epochs=1)
    for x, y in batches:
        fit(expected, x, y, 1, len(x), shuffle=False)
    assert_same_weights(net, expected)


def test_two_batches_as_validation_are_not_taken_for_x_and_y():
    net = mlp(4, 4)
    history = fit(net, X, X, validation=[(X[:8], X[:8]), (X[8:16], X[8:16])])
    assert_close(history.val_loss[-1], net.evaluate(X[:16], X[:16]), "float32")


def test_batches_share_a_compiled_run(monkeypatch):
    runs, run = [], CompiledCall.run
    monkeypatch.setattr(CompiledCall, "run", lambda *given: (runs.append(given[1]), run(*given)))
    fit(mlp(), Source(), epochs=1)
    assert runs == [64, 23, 1]


def test_predictions_come_in_order():
    net = mlp()
    for source in (Source(), (x for x, _ in BATCHES)):
        assert_close(net.predict(source), net.predict(X), "float32")


@pytest.mark.parametrize("once", [one_buffer_refilled, lambda: iter(BATCHES)])
def test_a_one_shot_source_gives_one_epoch_and_is_refused_unread_for_more(once):
    net, untouched, source = mlp(), mlp(), once()
    for arguments, purpose in [
        ({"x": source}, "10 epochs"),
        ({"x": source, "until_epoch": 2}, "2 epochs"),
        ({"x": source, "epochs": 1, "metrics": ["r2"]}, "metrics"),
        ({"x": X, "y": Y, "validation": source}, "validation"),
    ]:
        with pytest.raises(ValueError, match=f"only once.*{purpose}"):
            net.fit(**arguments)
    assert_same_weights(net, untouched)
    assert_array_equal(fit(net, source, epochs=1).loss, fit(untouched, BATCHES, epochs=1).loss)


def test_a_source_that_only_seems_to_start_again_is_an_error():
    spent = iter(BATCHES)
    with pytest.raises(ValueError, match="start anew"):
        fit(mlp(), lambda: spent)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X[:8] * [1, np.nan, 1, 1], Y[:8]), "row 0, column 1"),
        ((X[:8], Y[:7]), "y has 7"),
        ((X[:0], Y[:0]), "no rows"),
        ((X[:8, :3], Y[:8]), "expected 4"),
        ((X[:8], None), "y is missing"),
    ],
)
def test_a_bad_batch_is_named_and_leaves_no_trace(bad, message):
    net = mlp()
    with pytest.raises(ValueError, match=f"batch 71: .*{message}"):
        fit(net, [*BATCHES[:70], bad, *BATCHES[70:]])
    assert_same_weights(net, mlp())


def test_rows_without_y_are_not_taken_for_batches():
    with pytest.raises(ValueError, match="y is missing"):
        fit(mlp(2, 1), [(0, 0), (0, 1)])
