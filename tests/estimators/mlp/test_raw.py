"""The fitted model as users see it: `coefs_`, `network_`, hidden activations and copies."""

import copy
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from xpnn import MLPClassifier, MLPRegressor
from xpnn.io.vocabulary import LAYERS


def by_hand(mlp, x):
    """Every layer's output, from `coefs_` and `intercepts_` alone."""
    outputs = [x]
    for matrix, bias in zip(mlp.coefs_[:-1], mlp.intercepts_[:-1], strict=True):
        outputs.append(np.maximum(outputs[-1] @ matrix + bias, 0))
    last = outputs[-1] @ mlp.coefs_[-1] + mlp.intercepts_[-1]
    return [*outputs[1:], softmax(last, axis=1) if last.shape[1] > 1 else last[:, 0]]


@pytest.mark.parametrize("sizes", [(), (6, 5)])
def test_coefs_network_and_activations_apply_to_raw_input(kind, sizes, table, answer):
    x, y = table
    mlp = kind(hidden_layer_sizes=sizes, dropout=0.1, max_iter=5).fit(x, y * 1000)
    *hidden, output = by_hand(mlp, x)
    assert_allclose(answer(mlp, x), output, atol=1e-7)
    assert_allclose(mlp.network_.predict(x).squeeze(), output, atol=1e-7)
    assert {type(layer) for layer in mlp.network_.layers} <= set(LAYERS.values())
    for found, expected in zip(mlp.hidden_activations(x), hidden, strict=True):
        assert_allclose(found, expected, atol=1e-9)


def test_coefs_apply_to_held_inputs_which_leave_the_bulk_as_it_is(kind, table, answer):
    x, y = table
    x[::7, 0], x[::11, 0] = -9999, -8888
    mlp = kind(max_iter=5, random_state=0).fit(x, y)
    held, is_bulk = mlp.held_inputs(x), x[:, 0] > -100
    assert_allclose(held[is_bulk], x[is_bulk], atol=1e-9)
    assert_allclose(answer(mlp, x), by_hand(mlp, held)[-1], atol=1e-7)
    assert_allclose(answer(mlp, x), mlp.network_.predict(x).squeeze(), atol=1e-7)


def test_a_large_offset_does_not_cancel_in_float32():
    steps = np.random.default_rng(0).integers(-8, 8, (500, 2))
    x, y = (steps + 4_000_000).astype(np.float32), steps[:, 0] * steps[:, 1]
    mlp = MLPRegressor(random_state=0).fit(x, y)
    assert mlp.score(x, y) > 0.95
    served = mlp.network_.predict(x)
    assert served.dtype == mlp.predict(x).dtype == mlp.coefs_[0].dtype == np.float32
    assert_allclose(served[:, 0], mlp.predict(x), atol=1e-3)


def edit_in_place(mlp):
    mlp.coefs_[0][1] = 0


def replace_an_item(mlp):
    mlp.intercepts_[-1] = mlp.intercepts_[-1] + np.arange(1, mlp.n_outputs_ + 1)


def replace_the_list(mlp):
    mlp.coefs_ = [matrix / 2 for matrix in mlp.coefs_]


def prune_units(mlp):
    mlp.coefs_ = [mlp.coefs_[0][:, :9], mlp.coefs_[1][:9]]
    mlp.intercepts_[0] = mlp.intercepts_[0][:9]


@pytest.mark.parametrize("edit", [edit_in_place, replace_an_item, replace_the_list, prune_units])
def test_edits_reach_predictions_copies_and_further_training(kind, edit, table, answer):
    x, y = table
    mlp = kind(max_iter=5, random_state=0).fit(x, y)
    before = answer(mlp, x)
    edit(mlp)
    expected = by_hand(mlp, x)[-1]
    assert not np.allclose(expected, before)
    assert_allclose(answer(copy.deepcopy(mlp), x), expected, atol=1e-9)
    mlp.set_params(learning_rate_init=1e-12).partial_fit(x, y)
    assert_allclose(answer(mlp, x), expected, atol=1e-6)


def test_training_updates_arrays_that_are_held(table):
    mlp = MLPRegressor().partial_fit(*table)
    held, before = mlp.coefs_[0], mlp.coefs_[0].copy()
    assert mlp.partial_fit(*table).coefs_[0] is held
    assert not np.allclose(held, before)


def test_weights_assigned_to_a_new_estimator(table):
    x, y = table
    trained, new = MLPRegressor(max_iter=5).fit(x, y), MLPRegressor()
    new.coefs_, new.intercepts_ = trained.coefs_, trained.intercepts_
    assert_allclose(new.predict(x), trained.predict(x), atol=1e-9)


def test_weights_that_make_no_network_are_refused(table):
    mlp = MLPClassifier(max_iter=1).fit(*table)
    mlp.coefs_[1] = mlp.coefs_[1][:5]
    with pytest.raises(ValueError, match="do not make a network"):
        mlp.predict(table[0])


def through_joblib(mlp, folder):
    joblib.dump(mlp, folder / "mlp")
    return joblib.load(folder / "mlp", mmap_mode="r")


COPIES = {
    "pickle": lambda mlp, folder: pickle.loads(pickle.dumps(mlp)),
    "deepcopy": lambda mlp, folder: copy.deepcopy(mlp),
    "joblib": through_joblib,
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_a_copy_trains_on_exactly_as_the_original(kind, way, solver, table, answer, tmp_path):
    x, y = table
    mlp = kind(solver=solver, dropout=0.2, batch_size=32, max_iter=3).fit(x, y)
    before = mlp.coefs_[0].copy()
    twin = COPIES[way](mlp, tmp_path)
    twin.partial_fit(x, y).partial_fit(x, y)
    assert_array_equal(mlp.coefs_[0], before)
    mlp.partial_fit(x, y).partial_fit(x, y)
    assert_array_equal(twin.coefs_[0], mlp.coefs_[0])
    assert_array_equal(answer(twin, x), answer(mlp, x))
    assert twin.loss_curve_ == mlp.loss_curve_
