import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from xpnn import DivergenceError, SelfOrganizingMap
from xpnn.estimators.classical import som

X = load_digits().data / 16


def test_the_winner_and_its_neighbours_move_toward_the_input():
    before = np.stack(np.indices((5, 6)), axis=2).astype(float)
    x = np.array([1.2, 3.3])
    model = SelfOrganizingMap(5, 6, epochs=1, sigma=1, init=before).fit([x])
    way_on_grid = np.linalg.norm(before - [1, 3], axis=2, keepdims=True)
    assert_allclose(model.weights_ - before, 0.5 * np.exp(-(way_on_grid**2) / 2) * (x - before))


@pytest.mark.parametrize(("rows", "cols", "features"), [(4, 7, 3), (9, 2, 33), (1, 17, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_takes_minisoms_steps(optional, rows, cols, features, dtype, tolerance):
    x = np.random.default_rng(0).random((60, features))
    schedules = {
        "decay_function": "linear_decay_to_zero",
        "sigma_decay_function": "inverse_decay_to_one",
    }
    theirs = optional("minisom").MiniSom(rows, cols, features, 2, random_seed=0, **schedules)
    theirs.get_weights()[:] = start = np.random.default_rng(1).random((rows, cols, features))
    theirs.train(x, 3 * len(x))
    ours = SelfOrganizingMap(
        rows, cols, epochs=3, sigma=2, final_sigma=1, init=start, shuffle=False
    )
    ours.fit(x.astype(dtype))
    assert_allclose(ours.weights_, theirs.get_weights(), atol=tolerance)
    assert ours.quantization_error(x) == pytest.approx(theirs.quantization_error(x), rel=1e-4)
    assert ours.topographic_error(x) == theirs.topographic_error(x)
    heights = ours.u_matrix()
    assert_allclose(heights / heights.max(), theirs.distance_map("mean"), atol=1e-4)


def test_a_chain_puts_itself_in_order():
    x = np.random.default_rng(0).random((500, 1))
    for seed in range(5):
        steps = np.diff(SelfOrganizingMap(1, 20, random_state=seed).fit(x).weights_.ravel())
        assert np.all(steps > 0) or np.all(steps < 0)


def test_defaults_keep_similar_digits_together():
    model = SelfOrganizingMap(random_state=0).fit(X)
    assert model.topographic_error(X) < 0.1
    assert model.quantization_error(X) < 0.65 * np.linalg.norm(X - X.mean(axis=0), axis=1).mean()


def test_distances_far_from_the_origin_and_in_batches(monkeypatch):
    monkeypatch.setattr(som, "_NUMBERS_PER_BATCH", 1000)
    x = X[:100] + 1e8
    model = SelfOrganizingMap(3, 4, random_state=0).fit(x)
    expected = cdist(x, model.weights_.reshape(12, -1))
    assert_allclose(model.transform(x), expected, atol=1e-6)
    assert_array_equal(model.predict(x), expected.argmin(axis=1))


def test_a_map_of_one_unit():
    model = SelfOrganizingMap(1, 1, random_state=0).fit(X)
    assert_allclose(model.weights_[0, 0], X.mean(axis=0), atol=0.2)
    assert model.u_matrix().tolist() == [[0]]
    assert model.topographic_error(X) == 0


def test_distances_that_overflow_are_reported():
    with pytest.raises(DivergenceError, match="scale X"):
        SelfOrganizingMap(2, 2).fit(X.astype(np.float32) * 1e25)


def test_initial_weights_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"init must have shape \(2, 3, 64\), not \(3, 2, 64\)"):
        SelfOrganizingMap(2, 3, init=np.zeros((3, 2, 64))).fit(X)
