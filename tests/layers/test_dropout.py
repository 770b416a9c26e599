import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import Spy, both_paths, fit, normal
from xpnn import Dropout, Network


def train_on_ones(*layers, seed=0, **options):
    """Four steps of 100 rows of 129."""
    x = np.ones((200, 129))
    fit(Network(layers, "mse", seed=seed, **options), x, -x, 2, 100)


@both_paths
@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9])
def test_drops_at_its_rate_and_masks_the_gradient_alike(compiled, rate):
    before, after = Spy(), Spy()
    train_on_ones(before, Dropout(rate), after, compiled=compiled)
    output = np.array(after.inputs)
    assert np.mean(output == 0) == pytest.approx(rate, abs=0.01)
    assert_allclose(output[output != 0], 1 / (1 - rate), rtol=1e-6)
    assert_allclose(before.errors, output * after.errors, rtol=1e-6)


def test_masks_are_independent_across_steps_rows_columns_seeds_and_layers():
    first, second, other = Spy(), Spy(), Spy()
    train_on_ones(Dropout(0.5), first, Dropout(0.5), second)
    train_on_ones(Dropout(0.5), other, seed=1)
    mask = np.array(first.inputs) > 0
    neighbours = [np.roll(mask, shift, axis) for axis in range(3) for shift in (1, 2)]
    for unrelated in (*neighbours, np.array(other.inputs) > 0):
        assert np.mean(mask == unrelated) == pytest.approx(0.5, abs=0.015)
    assert np.mean(np.array(second.inputs) > 0) == pytest.approx(0.25, abs=0.01)


def test_does_nothing_outside_training():
    net, x = Network([Dropout(0.5)], "mse", dtype="float64"), normal(20, 7)
    history = fit(net, x, x, validation=(x, x))
    assert min(history.loss) > 0
    assert history.val_loss == [0, 0]
    assert net.evaluate(x, x) == 0
    assert_array_equal(net.predict(x), x)


def test_a_changed_rate_takes_effect():
    net, x = Network([Dropout(0.5)], "mse"), normal(20, 7)
    assert min(fit(net, x, x).loss) > 0
    net.layers[0].rate = 0
    assert fit(net, x, x).loss == [0, 0]


def test_alone_it_draws_a_new_mask_each_time():
    layer, x = Dropout(0.5), np.ones((20, 20))
    first, second = layer.forward(x), layer.forward(x)
    assert not np.array_equal(first, second)
    assert_array_equal(layer.backward(x), second)
    layer.training = False
    assert_array_equal(layer.forward(x), x)
