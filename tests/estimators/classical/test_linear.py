import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import xpnn
from xpnn import LinearRegression

X, Y = np.array([[1.5, 1], [2.4, 2], [3.5, 3]]), np.array([2.1, 4.2, 5.9])


@pytest.mark.parametrize(("solver", "rtol"), [("exact", 1e-13), ("gd", 1e-9)])
def test_house_prices(data_folder, solver, rtol):
    data = xpnn.datasets.load_california_housing(data_folder / "california_housing.csv")
    line = LinearRegression(solver=solver).fit(data.x_train[:, :1], data.y_train)
    assert_allclose(line.coef_, [0.4193384939381271], rtol=rtol)
    assert_allclose(line.intercept_, 0.4445972916907879, rtol=rtol)


@pytest.mark.parametrize(
    ("steps", "weights", "bias"),
    [(1, [0.30116, 0.26746667], 0.0724), (2000, [0.79817882, 1.09989632], -0.10282898)],
)
def test_the_textbooks_gradient_steps(steps, weights, bias):
    model = LinearRegression(solver="gd", learning_rate=0.01, max_iter=steps, tol=None)
    model.fit(X, Y, coef_init=[0.1, 0.1])
    assert_allclose([*model.coef_, model.intercept_], [*weights, bias], atol=1e-8)
    assert model.n_iter_ == len(model.loss_curve_) == steps
    assert model.loss_curve_[0] == pytest.approx(np.mean((Y - [0.25, 0.44, 0.65]) ** 2))


def test_steps_on_several_weighted_targets_are_pytorchs(torch):
    random = np.random.default_rng(0)
    x, y, weight = random.normal(size=(20, 3)), random.normal(size=(20, 2)), random.random(20)
    model = LinearRegression(solver="gd", learning_rate=0.1, max_iter=7, tol=None).fit(x, y, weight)
    w = torch.zeros(4, 2, dtype=torch.float64, requires_grad=True)
    for expected in model.loss_curve_:
        errors = (torch.tensor(x) @ w[:3] + w[3] - torch.tensor(y)) ** 2
        loss = errors.mean(axis=1) @ torch.tensor(weight / weight.sum())
        assert loss.item() == pytest.approx(expected)
        w = w - 0.1 * torch.autograd.grad(loss, w)[0]
    assert_allclose(np.vstack([model.coef_.T, model.intercept_]), w.detach())


@given(
    rows=st.integers(1, 40),
    features=st.integers(1, 20),
    targets=st.sampled_from([(), (1,), (3,)]),
    intercept=st.booleans(),
    weighted=st.booleans(),
)
def test_agrees_with_scikit_learn(rows, features, targets, intercept, weighted):
    random = np.random.default_rng([rows, features])
    x, y = random.normal(3, 2, (rows, features)), random.normal(size=(rows, *targets))
    weight = random.uniform(0.1, 2, rows) if weighted else None
    ours = LinearRegression(fit_intercept=intercept).fit(x, y, weight)
    theirs = linear_model.LinearRegression(fit_intercept=intercept).fit(x, y, weight)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-9)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-9)
    assert ours.predict(x).shape == y.shape


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_get_the_shortest_solution(dtype):
    random = np.random.default_rng(0)
    a, b, y = random.normal(size=(3, 200))
    x = np.column_stack([a, 10 * b, a + b, np.full(200, 0.1), np.eye(3)[np.arange(200) % 3]])
    model = LinearRegression().fit(x.astype(dtype), y)
    assert model.rank_ == 4
    assert_allclose(model.coef_, np.linalg.pinv(x - x.mean(axis=0), 1e-10) @ y, atol=1e-6)


@pytest.mark.parametrize("solver", ["exact", "gd"])
def test_the_columns_units_do_not_matter(solver):
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 3))
    units, y = np.array([1e-9, 1, 1e9]), x @ [1, 2, 3] + 4
    model = LinearRegression(solver=solver).fit(x * units + [0, 1e6, 0], y)
    assert_allclose(model.coef_ * units, [1, 2, 3], rtol=1e-8)


def test_a_badly_conditioned_polynomial():
    powers = np.linspace(0, 1, 200)[:, None] ** np.arange(1, 11)
    model = LinearRegression().fit(powers, powers.sum(axis=1))
    assert_allclose(model.coef_, np.ones(10), rtol=1e-6)


def test_a_rate_that_would_diverge_is_refused_with_one_that_works():
    limit = len(X) / np.linalg.norm(np.column_stack([X, np.ones(3)]), 2) ** 2
    with pytest.raises(xpnn.DivergenceError, match=f"under {limit:.3g}"):
        LinearRegression(solver="gd", learning_rate=1.01 * limit).fit(X, Y)
    model = LinearRegression(solver="gd", learning_rate=0.99 * limit).fit(X, Y)
    assert_allclose(model.predict(X), Y, atol=1e-4)


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        LinearRegression(solver="gd", max_iter=3).fit(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef_init": [1, 2, 3]}, r"coef_init must have shape \(2,\)"),
        ({"sample_weight": [1, -1, 1]}, "must not be negative"),
        ({"sample_weight": [0, 0, 0]}, "zero"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        LinearRegression(solver="gd").fit(X, Y, **options)
