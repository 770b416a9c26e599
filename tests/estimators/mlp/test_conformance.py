"""scikit-learn's own checks and tests, and its meta-estimators."""

import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
import sklearn
from sklearn import neural_network
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_diabetes, load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, BaggingRegressor
from sklearn.feature_selection import RFE, SequentialFeatureSelector
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from xpnn import MLPClassifier, MLPRegressor

SWAPPED_RUN = """
import sys, pytest, sklearn.neural_network as theirs, xpnn
for name in ("MLPClassifier", "MLPRegressor"):
    setattr(theirs, name, getattr(xpnn, name))
    if sys.argv[1] == "unscaled":
        getattr(xpnn, name).__init__.__kwdefaults__["scale"] = False
options = ["-q", "-rA", "--tb=no", "-p", "no:cacheprovider", "-k", sys.argv[2]]
pytest.main([*options, "--pyargs", "sklearn.neural_network.tests.test_mlp"])
"""
READ_PRIVATE_NAMES = {
    "test_gradient",
    "test_learning_rate_warmstart",
    "test_adaptive_learning_rate",
    "test_n_iter_no_change",
    "test_n_iter_no_change_inf",
}
DEMAND_A_FAILURE = {"test_nonfinite_params", "test_lbfgs_classification_maxfun[X1-y1]"}


def outcomes(folder, mode, chosen=""):
    command = [sys.executable, "-c", SWAPPED_RUN, mode, chosen]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^(PASSED|FAILED|ERROR) \S*::(\S+)", output, re.MULTILINE)
    return {name: outcome == "PASSED" for outcome, name in found}


def test_scikit_learns_own_tests_pass_with_the_import_swapped(pd, tmp_path):
    passed = outcomes(tmp_path, "default")
    assert len(passed) >= (58 if sklearn.__version__.startswith("1.7.") else 59)
    assert {name for name in passed if not passed[name]} <= READ_PRIVATE_NAMES | DEMAND_A_FAILURE


def test_the_failures_that_they_demand_return_without_scaling(tmp_path):
    passed = outcomes(tmp_path, "unscaled", "nonfinite or classification_maxfun")
    assert all(passed[name] for name in DEMAND_A_FAILURE)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_check_estimator(pd, kind, solver):
    estimator_checks.check_estimator(kind(solver=solver))


def test_column_names_are_checked_as_scikit_learn_does(pd, kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(max_iter=3))


def test_the_parameters_start_with_scikit_learns(kind):
    def parameters(estimator):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(estimator).parameters.values()
        ]

    theirs = parameters(getattr(neural_network, kind.__name__))
    assert parameters(kind)[: len(theirs)] == theirs


@pytest.mark.parametrize("options", [{}, {"early_stopping": True}, {"solver": "lbfgs"}])
def test_every_fitted_attribute_is_there(kind, options):
    x, y = load_iris(return_X_y=True)
    theirs = getattr(neural_network, kind.__name__)(max_iter=2, **options).fit(x, y)
    ours = kind(max_iter=2, **options).fit(x, y)
    for name, value in vars(theirs).items():
        if name.endswith("_"):
            assert (getattr(ours, name) is None) == (value is None), name


def test_a_pipeline_in_a_parallel_grid_search():
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(PCA(3), MLPClassifier(random_state=0))
    grid = {"mlpclassifier__alpha": [1e-4, 1e4]}
    parallel, serial = (GridSearchCV(pipeline, grid, cv=3, n_jobs=n).fit(x, y) for n in (2, 1))
    assert parallel.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert parallel.best_score_ == serial.best_score_ > 0.9


def test_bagging_and_calibration():
    x, y = load_iris(return_X_y=True)
    mlp = MLPClassifier(random_state=0)
    assert BaggingClassifier(mlp, 3, random_state=0).fit(x, y).score(x, y) > 0.9
    calibrated = CalibratedClassifierCV(mlp, cv=3).fit(x, y)
    assert calibrated.score(x, y) > 0.9
    np.testing.assert_allclose(calibrated.predict_proba(x).sum(axis=1), 1)
    x, y = load_diabetes(return_X_y=True)
    assert BaggingRegressor(MLPRegressor(), 3, random_state=0).fit(x, y).score(x, y) > 0.5


def test_gaps_inside_ensembles_and_feature_selection():
    x, y = load_iris(return_X_y=True)
    x = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    mlp = MLPClassifier(16, solver="lbfgs", max_iter=20, random_state=0)
    with_nones = np.where(np.isnan(x), None, x)  # AdaBoost itself refuses NaN, for any estimator
    for ensemble, given in ((BaggingClassifier, x), (AdaBoostClassifier, with_nones)):
        assert ensemble(mlp, n_estimators=3, random_state=0).fit(given, y).score(given, y) > 0.9
    x[:, :2] = np.random.default_rng(1).permutation(x[:, :2])
    by_scores = SequentialFeatureSelector(mlp, n_features_to_select=1, cv=2)
    by_weights = RFE(mlp, n_features_to_select=2, importance_getter=weight_of_each_column)
    assert by_scores.fit(x, y).get_support()[2:].any()
    assert by_weights.fit(x, y).get_support()[2:].any()


def weight_of_each_column(mlp):
    return np.abs(mlp.coefs_[0][: mlp.n_features_in_]).sum(axis=1)


def test_importing_xpnn_loads_no_scikit_learn():
    code = "import sys, xpnn; assert 'sklearn' not in sys.modules; xpnn.MLPRegressor"
    subprocess.run([sys.executable, "-c", code + "; assert 'sklearn' in sys.modules"], check=True)
