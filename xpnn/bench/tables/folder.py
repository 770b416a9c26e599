"""A folder of tables: CSV files with the target last, which `tables.json` may describe."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

_MOST_CLASSES = 30
_TEST_SHARE = 0.25


class Split(NamedTuple):
    x: Any
    y: np.ndarray
    x_test: Any
    y_test: np.ndarray


class Table(NamedTuple):
    name: str
    x: Any
    y: np.ndarray
    """Quantities, or class numbers."""
    is_regression: bool
    categorical: list[str]

    def split(self, seed: int) -> Split:
        can_stratify = not self.is_regression and np.bincount(self.y).min() > 1
        x, x_test, y, y_test = train_test_split(
            self.x,
            self.y,
            test_size=_TEST_SHARE,
            random_state=seed,
            stratify=self.y if can_stratify else None,
        )
        return Split(x, y, x_test, y_test)


def table_files(folder: Path) -> dict[str, Path]:
    paths = sorted([*folder.glob("*.csv"), *folder.glob("*.csv.gz")])
    return {path.name.removesuffix(".gz").removesuffix(".csv"): path for path in paths}


def read_table(name: str, path: Path) -> Table:
    """Where no task is given, a target of words or of a few whole numbers holds classes."""
    index = path.with_name("tables.json")
    facts = json.loads(index.read_bytes()).get(name, {}) if index.exists() else {}
    frame = pd.read_csv(path)
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1]
    if "task" in facts:
        is_regression = facts["task"] == "regression"
    else:
        is_regression = y.dtype.kind in "if" and (y.nunique() > _MOST_CLASSES or (y % 1).any())
    named = facts.get("categorical", ())
    categorical = [column for column in x if column in named or x[column].dtype.kind not in "iufb"]
    y = y.to_numpy(float) if is_regression else np.unique_inverse(y.to_numpy())[1]
    return Table(name, x, y, bool(is_regression), categorical)
