import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import (
    Spy,
    assert_close,
    assert_same_weights,
    both_dtypes,
    both_paths,
    fit,
    mlp,
    normal,
    regression,
    weights_of,
)
from xpnn import SGD, Adam, CosineDecay, Network

X, Y = regression()
NUMBERS = np.arange(50.0)


def rows_seen(spy, epochs):
    return np.concatenate(spy.inputs).reshape(epochs, -1)


@pytest.mark.parametrize(("sizes", "batch_size"), [((4, 7, 2), 1), ((300, 200, 9), 128)])
def test_the_same_seed_gives_the_same_bits_and_another_does_not(sizes, batch_size):
    x, y = regression(300, sizes[0], sizes[-1])
    nets = [mlp(*sizes, dropout=0.2, seed=seed) for seed in (5, 5, 6, None, None)]
    losses = [tuple(fit(net, x, y, 2, batch_size, validation=0.1).loss) for net in nets]
    assert_same_weights(*nets[:2])
    assert losses[0] == losses[1]
    assert len(set(losses)) == 4


@both_dtypes
@pytest.mark.parametrize("again", ["kept", "passed again"])
@pytest.mark.parametrize(
    "optimizer",
    [lambda: Adam(CosineDecay(0.02, 30, warmup=4)), lambda: SGD(0.02, 0.9, clip_norm=1)],
    ids=["adam", "sgd"],
)
def test_five_epochs_and_five_more_equal_ten(dtype, optimizer, again):
    whole, halves = mlp(dropout=0.3, dtype=dtype), mlp(dropout=0.3, dtype=dtype)
    expected = fit(whole, X, Y, 10, optimizer=optimizer(), validation=0.2)
    first = fit(halves, X, Y, 5, optimizer=optimizer(), validation=0.2)
    halves.predict(X)
    second = fit(
        halves, X, Y, 5, optimizer=None if again == "kept" else optimizer(), validation=0.2
    )
    assert_same_weights(halves, whole)
    assert first.loss + second.loss == expected.loss
    assert first.val_loss + second.val_loss == expected.val_loss


@pytest.mark.parametrize(("batch_size", "sizes"), [(16, [16, 16, 16, 2]), (1000, [50])])
@pytest.mark.parametrize("shuffle", [True, False])
def test_each_epoch_takes_each_row_once_with_its_target(shuffle, batch_size, sizes):
    spy = Spy()
    history = fit(Network([spy], "mse", seed=0), NUMBERS, NUMBERS, 3, batch_size, shuffle=shuffle)
    seen = rows_seen(spy, 3)
    assert [len(batch) for batch in spy.inputs] == 3 * sizes
    assert_array_equal(np.sort(seen) if shuffle else seen, [NUMBERS] * 3)
    assert len(np.unique([*seen, NUMBERS], axis=0)) == (4 if shuffle else 1)
    assert history.loss == [0, 0, 0]
    assert history.val_loss == []


@both_paths
@pytest.mark.parametrize(("rows", "batch_size"), [(50, 16), (5001, 2), (40_003, 100)])
def test_the_epochs_loss_is_the_mean_over_rows(compiled, rows, batch_size):
    x, y = regression(rows)
    net = mlp(4, 2, dtype="float64", compiled=compiled)
    expected = np.mean((x @ net.layers[0].weights - y) ** 2)
    history = fit(net, x, y, 1, batch_size, optimizer=SGD(lambda step: 0))
    assert_allclose(history.loss, [expected], rtol=1e-12)


def test_train_is_fit_with_the_textbooks_settings():
    trained, fitted = mlp(), mlp()
    trained.train(X[:, None], Y[:, None], epochs=3, lr=0.05, verbose=False)
    fit(fitted, X, Y, 3, 1, optimizer=SGD(0.05), shuffle=False)
    assert_same_weights(trained, fitted)


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e307])
def test_a_whole_number_weight_repeats_its_row(loss, scale):
    counts, y = np.arange(50) % 4, Y if loss == "mse" else Y.argmax(axis=1)
    weighted, repeated = mlp(loss=loss, dtype="float64"), mlp(loss=loss, dtype="float64")
    first = fit(weighted, X, y, 3, 100, optimizer=SGD(0.1), sample_weight=scale * counts)
    second = fit(repeated, X.repeat(counts, 0), y.repeat(counts, 0), 3, 100, optimizer=SGD(0.1))
    assert_close(weights_of(weighted), weights_of(repeated), "float64")
    assert_close(first.loss, second.loss, "float64")


def test_weights_follow_their_rows_through_the_shuffle():
    weights, spoiled = np.arange(50) % 2, Y.copy()
    spoiled[::2] = 1000
    clean, dirty = mlp(), mlp()
    fit(clean, X, Y, 2, 3, sample_weight=weights, validation=0.2)
    fit(dirty, X, spoiled, 2, 3, sample_weight=weights, validation=0.2)
    assert_same_weights(clean, dirty)


@pytest.mark.parametrize("weights", [None, np.arange(13)], ids=["plain", "weighted"])
def test_validation_is_measured_after_each_epoch_and_disturbs_nothing(weights):
    x, y, expected = normal(13, 4, seed=3), normal(13, 2, seed=4), []

    def by_hand(net, history):
        expected.append(np.average(np.mean((net.predict(x) - y) ** 2, axis=1), weights=weights))

    watched, plain = mlp(dropout=0.2), mlp(dropout=0.2)
    validation = (x, y) if weights is None else (x, y, weights)
    history = fit(watched, X, Y, 3, validation=validation, callbacks=[by_hand], metrics=["r2"])
    fit(plain, X, Y, 3)
    assert_close(history.val_loss, expected, "float32")
    assert_same_weights(watched, plain)


def test_a_held_out_fraction_is_never_trained_on():
    spy = Spy()
    net, y, weights = Network([spy], "mse", seed=0, dtype="float64"), np.zeros(50), NUMBERS + 1
    fit(net, NUMBERS, y, 1, validation=0.2)
    history = fit(net, NUMBERS, y, 1, validation=0.2, sample_weight=weights)
    first, second = np.sort(rows_seen(spy, 2)).astype(int)
    held = np.setdiff1d(range(50), first)
    assert_array_equal(first, second)
    assert len(held) == 10
    assert np.ptp(held) > 9  # not a block from one end, which sorted data would spoil
    assert_allclose(history.loss, np.average(first**2, weights=weights[first]))
    assert_allclose(history.val_loss, np.average(held**2, weights=weights[held]))
