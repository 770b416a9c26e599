"""scikit-learn's rules on a frame's columns, for every library and for labels of any type."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from xpnn.backend.dataframes import column_names, library_of, without_index

_MOST_LISTED = 5


def has_text_labels(frame: Any) -> bool:
    return library_of(frame) != "pandas" or all(isinstance(name, str) for name in frame.columns)


def note_columns(estimator: Any, frame: Any, y: Any = "no_validation") -> None:
    """Sets `n_features_in_` and `feature_names_in_`."""
    validate_data(estimator, without_index(frame), y, skip_check_array=True)
    if library_of(frame) != "pandas":  # whose names not every release of scikit-learn can read
        estimator.feature_names_in_ = np.array(column_names(frame), object)


def require_columns(estimator: Any, frame: Any, names: tuple[str, ...] | None) -> None:
    """With no `names`, the columns go by position. The words are those that its checks demand."""
    if names is None:
        validate_data(estimator, without_index(frame), reset=False, skip_check_array=True)
    elif (found := column_names(frame)) != names:
        faults = _listed("unseen at fit time", set(found) - set(names))
        faults += _listed("seen at fit time, yet now missing", set(names) - set(found))
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + (faults or "Feature names must be in the same order as they were in fit.\n")
        )


def _listed(fault: str, names: set[str]) -> str:
    lines = [*sorted(names)[:_MOST_LISTED], *["..."] * (len(names) > _MOST_LISTED)]
    return f"Feature names {fault}:\n" + "".join(f"- {line}\n" for line in lines) if names else ""
