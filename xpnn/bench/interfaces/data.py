"""The data of the cases. Nothing is downloaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from xpnn import datasets


class Split(NamedTuple):
    x: Any
    y: Any
    x_test: Any
    y_test: Any

    def prepared(self, transformer: Any) -> "Split":
        x = transformer.fit_transform(self.x)
        return self._replace(x=x, x_test=transformer.transform(self.x_test))

    def converted(self, convert: Callable[[Any], Any]) -> "Split":
        return self._replace(x=convert(self.x), x_test=convert(self.x_test))


def _split(x: Any, y: Any) -> Split:
    x, x_test, y, y_test = train_test_split(x, y, random_state=0)
    return Split(x, y, x_test, y_test)


def _entry(folder: Path | None, name: str) -> Path:
    if folder is None or not (folder / name).exists():
        raise FileNotFoundError(f"the data folder has no {name}")
    return folder / name


def table_encoder(as_sparse: bool = False) -> Any:
    """What a user of scikit-learn puts before its MLP."""
    return make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
        sparse_threshold=float(as_sparse),
    )


def mnist(folder: Path | None) -> Split:
    return Split(*datasets.load_mnist(_entry(folder, "mnist")))


def housing(folder: Path | None) -> Split:
    raw = datasets.load_california_housing(_entry(folder, datasets.HOUSING_FILE))
    return Split(*raw).prepared(StandardScaler())


def iris(folder: Path | None) -> Split:
    return _split(*load_iris(return_X_y=True)).prepared(StandardScaler())


def adult_frame(folder: Path | None) -> Split:
    import pandas as pd

    train = pd.read_csv(_entry(folder, "adult.data"), header=None)
    test = pd.read_csv(_entry(folder, "adult.test"), header=None, skiprows=1)
    y, y_test = train.pop(14), test.pop(14).str.rstrip(".")
    return Split(train.add_prefix("column "), y, test.add_prefix("column "), y_test)


def adult(folder: Path | None, as_sparse: bool = False) -> Split:
    x, y, x_test, y_test = adult_frame(folder).prepared(table_encoder(as_sparse))
    return Split(x, (y == " >50K").to_numpy(int), x_test, (y_test == " >50K").to_numpy(int))


def adult_sparse(folder: Path | None) -> Split:
    return adult(folder, as_sparse=True)


def text(folder: Path | None) -> Split:
    """Synthetic TF-IDF rows: words by Zipf's law, a tenth of them shifted by the row's topic."""
    rows, words, length, random = 4000, 20_000, 100, np.random.default_rng(0)
    frequency = 1 / np.arange(1, words + 1)
    topics = random.integers(5, size=rows)
    drawn = random.choice(words, (rows, length), p=frequency / frequency.sum())
    drawn[:, :10] = (drawn[:, :10] + 1000 * (1 + topics[:, None])) % words
    places = np.arange(rows).repeat(length), drawn.ravel()
    counts = sparse.csr_matrix((np.ones(drawn.size), places), (rows, words))
    return _split(TfidfTransformer().fit_transform(counts), topics)
