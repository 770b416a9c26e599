"""With no scaling and no shuffling, training must follow scikit-learn's step for step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

from xpnn import MLPClassifier, MLPRegressor, Network
from xpnn.estimators.mlp import gradients
from xpnn.estimators.mlp.settings import ACTIVATIONS
from xpnn.runtime.runner import Runner

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 5))
TASKS = {
    "binary": (MLPClassifier, X[:, 0] > X[:, 1], {}),
    "multiclass": (MLPClassifier, X[:, :3].argmax(axis=1), {"activation": "tanh"}),
    "multilabel": (MLPClassifier, (X[:, :3] > 0).astype(int), {"activation": "logistic"}),
    "regression": (MLPRegressor, X[:, 0] * X[:, 1], {}),
    "poisson": (MLPRegressor, RANDOM.poisson(np.exp(X[:, :2] / 2)), {"loss": "poisson"}),
}
SOLVERS = {
    "adam": {},
    "nesterov": {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.05},
    "adaptive": {
        "solver": "sgd",
        "learning_rate": "adaptive",
        "nesterovs_momentum": False,
        "tol": 10,
        "n_iter_no_change": 1,
        "max_iter": 50,
    },
    "lbfgs": {"solver": "lbfgs"},
}


def both(kind, y, weights=None, **options):
    options = {"hidden_layer_sizes": (7, 4), "max_iter": 8, "alpha": 0.1, **options}
    options |= {"shuffle": False, "random_state": 0}
    theirs = getattr(neural_network, kind.__name__)(**options).fit(X, y, sample_weight=weights)
    ours = kind(scale=False, **options).fit(X, y, sample_weight=weights)
    assert ours.n_iter_ == theirs.n_iter_
    for mine, other in zip(
        ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True
    ):
        assert_allclose(mine, other, atol=1e-9)
    return ours, theirs


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("task", TASKS)
def test_the_same_steps_as_scikit_learn(task, solver, answer):
    kind, y, options = TASKS[task]
    ours, theirs = both(kind, y, batch_size=128, **options, **SOLVERS[solver])
    assert_allclose(answer(ours, X), answer(theirs, X), atol=1e-8)
    assert_allclose(ours.loss_, theirs.loss_, rtol=1e-3)


@pytest.mark.parametrize("most_rows", [0, len(X)], ids=["batches", "one batch"])
@pytest.mark.parametrize("task", TASKS)
def test_lbfgs_takes_those_steps_in_batches_too(task, most_rows, monkeypatch):
    monkeypatch.setattr(gradients, "_ROWS_IN_ONE_BATCH", most_rows)
    kind, y, options = TASKS[task]
    both(kind, y, np.linspace(0, 2, len(X)), solver="lbfgs", **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("hidden", [(), (7, 4)], ids=str)
def test_lbfgs_ends_alike_on_sparse_and_dense_rows(activation, hidden):
    x = sparse.random(1100, 150, 0.015, "csr", random_state=0)
    options = {"solver": "lbfgs", "max_iter": 8, "random_state": 0, "scale": False}
    mlp, y = MLPRegressor("huber", hidden, activation, **options), np.sin(x @ np.arange(150))
    assert_allclose(mlp.fit(x, y).predict(x), mlp.fit(x.toarray(), y).predict(x), atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("rule", [{"tol": 0}, {"tol": 1e-2}, {"tol": 1e9}, {"max_fun": 5}], ids=str)
def test_lbfgs_stops_where_scikit_learn_does(rule):
    y = X[:, 0] + X[:, 1] ** 2
    ours, _ = both(MLPRegressor, y, solver="lbfgs", hidden_layer_sizes=(), max_iter=99, **rule)
    assert ours.n_iter_ < 99


def test_lbfgs_goes_on_after_an_overflow():
    x = np.linspace(0, 3000, 50)[:, None]
    mlp = MLPRegressor("poisson", (), solver="lbfgs", scale=False, alpha=0, warm_start=True)
    mlp.coefs_, mlp.intercepts_ = [np.zeros((1, 1))], [np.zeros(1)]
    assert_allclose(mlp.fit(x, np.exp(x[:, 0] / 1000)).coefs_[0], 1e-3, 1e-3)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sample_weights_as_in_scikit_learn(solver):
    weights = np.random.default_rng(1).uniform(0, 7, len(X))
    ours, theirs = both(*TASKS["multiclass"][:2], weights, batch_size=len(X), solver=solver)
    assert_allclose(ours.loss_, theirs.loss_, rtol=1e-9)


def test_the_loss_curve_of_several_outputs():
    ours, theirs = both(MLPRegressor, X[:, :3] ** 2, batch_size=len(X))
    assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-9)
    assert (ours.t_, ours.best_loss_) == pytest.approx((theirs.t_, theirs.best_loss_))


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_wild_targets(loss):
    clean = 300 * X[:, 0] + 1000
    y = np.where(np.arange(len(X)) % 30 == 0, 1e7, clean)
    peer = QuantileRegressor(alpha=0).fit(X, y).score(X, clean)
    mlp = MLPRegressor(loss, (), learning_rate_init=0.01, tol=0, random_state=0).fit(X, y)
    assert mlp.score(X, clean) > peer - 0.01
    assert MLPRegressor(random_state=0, max_iter=20).fit(X, y).score(X, clean) < 0


def test_early_stopping_keeps_the_weights_of_the_least_validation_loss():
    y = (X[:, 0] + np.random.default_rng(1).normal(size=len(X))) > 0
    mlp = MLPClassifier(early_stopping=True, learning_rate_init=0.02, random_state=0)
    mlp.fit(X[:100], y[:100], X_val=X[100:], y_val=y[100:])
    best = int(np.argmin(mlp.validation_loss_curve_))
    assert mlp.n_iter_ == best + 1 + mlp.n_iter_no_change + 1
    assert mlp.t_ == 100 * mlp.n_iter_
    assert mlp.best_validation_loss_ == pytest.approx(log_loss(y[100:], mlp.predict_proba(X[100:])))
    assert mlp.validation_scores_[best] == pytest.approx(mlp.score(X[100:], y[100:]))


def test_validation_rows_alone_only_draw_a_curve():
    y, weights = 1e4 * X[:, 0] ** 2, np.arange(100)
    plain = MLPRegressor(max_iter=5, random_state=0).fit(X[100:], y[100:])
    mlp = MLPRegressor(max_iter=5, random_state=0)
    mlp.fit(X[100:], y[100:], X_val=X[:100], y_val=y[:100], sample_weight_val=weights)
    assert mlp.loss_curve_ == plain.loss_curve_
    assert len(mlp.validation_loss_curve_) == 5
    assert mlp.validation_scores_[-1] == pytest.approx(mlp.score(X[:100], y[:100], weights))


def test_class_weights_are_sample_weights():
    y = np.where(X[:, 0] > 1.3, "rare", "common")
    shares = len(y) / 2 / np.where(y == "rare", (y == "rare").sum(), (y != "rare").sum())
    options = {"max_iter": 5, "random_state": 0, "scale": False}
    expected = MLPClassifier(**options).fit(X, y, shares).predict_proba(X)
    for given in ("balanced", dict(zip(y.tolist(), shares, strict=True))):
        found = MLPClassifier(class_weight=given, **options).fit(X, y).predict_proba(X)
        assert_allclose(found, expected)


def test_class_weights_count_in_batches_of_one_row():
    mlp = MLPClassifier((), solver="sgd", learning_rate_init=0.002, class_weight={1: 4})
    for label in [0, 1] * 300:
        mlp.partial_fit([[0.0]], [label], classes=[0, 1])
    assert mlp.predict_proba([[0.0]])[0, 1] == pytest.approx(0.8, abs=0.02)


def test_dropout_acts_in_training_only():
    y = X[:, 0] * X[:, 1]
    plain, dropped = (MLPRegressor(dropout=d, max_iter=30, random_state=0) for d in (0, 0.5))
    assert dropped.fit(X, y).loss_ > 1.1 * plain.fit(X, y).loss_
    assert_allclose(dropped.predict(X)[:7], dropped.predict(X[:7]))


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "swish", "gelu", "softplus"])
def test_the_engines_activations(activation):
    y = X[:, 0] * X[:, 1]
    mlp = MLPRegressor(activation=activation, solver="lbfgs", max_iter=50, random_state=0)
    assert mlp.fit(X, y).score(X, y) > 0.9
    assert mlp.network_.layers[2].name == activation


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate_init": 0.1},
        {"alpha": 100},
        {"beta_1": 0.1},
        {"solver": "sgd"},
        {"batch_size": 10},
        {"dropout": 0.5},
        {"activation": "tanh"},
        {"loss": "huber"},
    ],
    ids=str,
)
def test_set_params_between_partial_fits_takes_effect(change):
    y = X[:, 0] ** 2
    same, changed = (MLPRegressor(random_state=0).partial_fit(X, y) for _ in range(2))
    changed.set_params(**change).partial_fit(X, y)
    assert np.abs(changed.predict(X) - same.partial_fit(X, y).predict(X)).max() > 1e-4


@pytest.mark.parametrize(
    "change", [{"hidden_layer_sizes": 3}, {"scale": False}, {"loss": "poisson"}]
)
def test_a_change_that_cannot_take_effect_is_refused(change):
    mlp = MLPRegressor().partial_fit(X, X[:, 0] ** 2).set_params(**change)
    with pytest.raises(ValueError, match=f"change of {next(iter(change))}"):
        mlp.partial_fit(X, X[:, 0] ** 2)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_ctrl_c_stops_a_grid_search_and_leaves_a_usable_model(solver, monkeypatch):
    owner, name = (Network, "fit") if solver == "adam" else (Runner, "gradients")
    run, y, calls = getattr(owner, name), X[:, 0] > 0, []

    def interrupted(*arguments, **options):
        calls.append(run(*arguments, **options))
        if solver == "adam" or len(calls) % 10 == 0:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(owner, name, interrupted)
    mlp = MLPClassifier(solver=solver, max_iter=30, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(mlp, {"alpha": [0.1, 1]}).fit(X, y)
    with pytest.raises(KeyboardInterrupt):
        mlp.fit(X, y)
    assert mlp.score(X, y) > 0.9


def test_divergence_is_an_error_and_leaves_nothing_fitted():
    mlp = MLPRegressor(solver="sgd", learning_rate_init=1e6, random_state=0)
    with pytest.raises(ValueError, match=r"diverged in epoch \d.*learning_rate_init is too high"):
        mlp.fit(X, X[:, 0])
    assert not hasattr(mlp, "coefs_")


def test_a_loss_that_blows_up_but_stays_finite_is_named():
    mlp = MLPRegressor("squared_error", (), solver="sgd", learning_rate_init=1.5, random_state=0)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        mlp.fit(X, X[:, 0])


def test_early_stopping_validates_only_on_rows_that_have_a_weight(kind, answer):
    y, weights = X[:, 0] > 0, np.arange(len(X)) % 20 == 0
    weighed, chosen = (kind(early_stopping=True, max_iter=3, random_state=0) for _ in range(2))
    weighed.fit(X, y, weights)
    chosen.fit(X[weights], y[weights])
    assert_allclose(weighed.validation_loss_curve_, chosen.validation_loss_curve_)
    assert_allclose(answer(weighed, X), answer(chosen, X))


def test_running_out_of_epochs_warns_at_the_callers_line():
    for solver in ("adam", "lbfgs"):
        with pytest.warns(ConvergenceWarning) as caught:
            MLPRegressor(solver=solver, max_iter=1).fit(X, X[:, 0])
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"activation": "softmax"}, "activation"),
        ({"hidden_layer_sizes": (3, 0)}, "hidden_layer_sizes"),
        ({"batch_size": 0}, "batch_size"),
        ({"momentum": 1.5}, "momentum"),
        ({"dropout": 1}, "dropout"),
        ({"dropout": 0.1, "solver": "lbfgs"}, "dropout"),
        ({"device": "tpu"}, "device"),
        ({"class_weight": {"typo": 2}}, "class_weight"),
        ({"class_weight": "even"}, "class_weight"),
    ],
)
def test_a_bad_setting_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        MLPClassifier(**options).fit(X, X[:, 0] > 0)


def test_a_fit_that_ends_in_a_spike_goes_back_to_its_best_epoch():
    options = {"learning_rate_init": 0.3, "batch_size": 20, "random_state": 2, "tol": 0}
    mlp = MLPRegressor(**options).fit(X, X[:, 0])
    assert mlp.loss_ > 2 * mlp.best_loss_
    best = MLPRegressor(max_iter=int(np.argmin(mlp.loss_curve_)) + 1, **options).fit(X, X[:, 0])
    assert_allclose(mlp.predict(X), best.predict(X))
