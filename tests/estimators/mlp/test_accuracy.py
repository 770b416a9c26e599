"""Default settings on real data, loaded as users load it."""

import pytest
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

from xpnn import MLPClassifier, MLPRegressor, datasets


@pytest.mark.parametrize("unit", [1e-3, 1, 1e5])
def test_raw_housing_in_any_unit(data_folder, unit):
    x, y, x_test, y_test = datasets.load_california_housing(data_folder / datasets.HOUSING_FILE)
    assert MLPRegressor(random_state=0).fit(x, y * unit).score(x_test, y_test * unit) >= 0.75


def test_mnist(data_folder):
    x, y, x_test, y_test = datasets.load_mnist(data_folder / "mnist")
    assert MLPClassifier(random_state=0).fit(x, y).score(x_test, y_test) >= 0.976


@pytest.mark.parametrize(("early_stopping", "least"), [(False, 0.83), (True, 0.85)])
@pytest.mark.parametrize("options", [{}, {"skipinitialspace": True, "na_values": "?"}])
def test_raw_adult(data_folder, pd, options, early_stopping, least):
    train = pd.read_csv(data_folder / "adult.data", header=None, **options)
    test = pd.read_csv(data_folder / "adult.test", header=None, skiprows=1, **options)
    y, y_test = train.pop(14), test.pop(14).str.rstrip(".")
    mlp = MLPClassifier(early_stopping=early_stopping, random_state=0).fit(train, y)
    assert mlp.score(test, y_test) >= least


@pytest.mark.parametrize("seed", range(5))
def test_iris_with_early_stopping(seed):
    x, y = load_iris(return_X_y=True)
    assert MLPClassifier(early_stopping=True, random_state=seed).fit(x, y).score(x, y) >= 0.9


def test_wine_is_close_to_boosted_trees(data_folder, pd):
    wine = pd.read_csv(data_folder / "winequality-red.csv", sep=";")
    x, x_test, y, y_test = train_test_split(wine, wine.pop("quality"), random_state=0)
    peer = HistGradientBoostingRegressor(random_state=0).fit(x, y).score(x_test, y_test)
    assert MLPRegressor(random_state=0).fit(x, y).score(x_test, y_test) > peer - 0.1


def test_a_single_wine_column_is_named_when_the_separator_is_wrong(data_folder, pd):
    wine = pd.read_csv(data_folder / "winequality-red.csv")
    with pytest.raises(ValueError, match=r"column 'fixed acidity;.*identifier or free text"):
        MLPRegressor().fit(wine, range(len(wine)))
