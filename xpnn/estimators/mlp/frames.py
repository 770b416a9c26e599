"""From a pandas DataFrame, as it comes, to a matrix of numbers."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from xpnn.estimators.mlp.scaling import sample_rows

_MISSING_MARKS = frozenset(("", "?", "-", ".", "na", "n/a", "nan", "null", "none"))
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4}|\d\d?\.\d\d?\.\d{4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d\d?:.*)?"
)
_PADDED_CODE = re.compile(r"0\d+")  # such as a postcode, which is no quantity
_FORMATTED_NUMBER = re.compile(r"[-+]?[$€£¥]? ?\d[\d,.]* ?[%€]?")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$|^Unnamed: 0$")
_MOST_DENSE_CATEGORIES = 256


def _text(value: Any) -> str:
    """One spelling for a category, whichever type a file reader chose for it."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def _distinct(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each row's place among the distinct values, or -1 where it is missing; and those values."""
    try:
        places, values = pd.factorize(column)
    except TypeError as error:
        raise _refusal(
            column, f"holds values that are neither numbers nor labels ({error})"
        ) from None
    return places, values.tolist()


def _number(value: Any) -> float | None:
    if isinstance(value, str) and value.strip().lower() in _MISSING_MARKS:
        return np.nan
    try:
        return None if isinstance(value, str) and "_" in value else float(value)
    except (TypeError, ValueError):
        return None


def _meaning(value: Any) -> float | None:
    """What a file reader makes of a value in a column that has only numbers, or only booleans."""
    number = {"true": 1.0, "false": 0.0}.get(str(value).strip().lower(), _number(value))
    if number is None or not math.isfinite(number):
        return None
    return number if number.is_integer() else float(f"{number:.6g}")  # as float32 would keep it


def _codes_of(column: pd.Series, values: list[Any], codes: dict[str | None, int]) -> list[int]:
    """Each value's code, or -1. What was "01" in fit is read as 1 from a file that has no "2A"."""
    found = [codes.get(_text(value), -1) for value in values]
    retyped = [i for i, value in enumerate(values) if found[i] < 0 and not isinstance(value, str)]
    spellings = defaultdict(list)
    for name in codes if retyped else ():
        if (meaning := _meaning(name)) is not None:
            spellings[meaning].append(name)
    for index in retyped:
        names = spellings.get(_meaning(values[index]), [])  # type: ignore[arg-type]
        if len(names) > 1:
            fault = f"holds {values[index]!r}, which could be any of the categories {names}"
            raise _refusal(column, fault, "read it as text, with dtype=str")
        found[index] = codes[names[0]] if names else -1
    return found


def _refusal(column: pd.Series, fault: str, cure: str = "drop it, or convert it") -> ValueError:
    return ValueError(f"column {column.name!r} {fault}; {cure}")


def _categories(column: pd.Series) -> list[str | None] | None:
    """A column's categories, with None for a missing value; or None if it holds numbers."""
    places, values = _distinct(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        values = column.cat.categories.tolist()  # all of them, which a stream may show only later
    else:
        if column.dtype.kind == "c":
            raise _refusal(column, "holds complex numbers")
        if column.dtype.kind in "mM" or _are_dates(values):
            raise _refusal(
                column, "holds dates or times", "drop it, or derive numbers such as its year"
            )
        numbers = [_number(value) for value in values]
        words = [value for value, number in zip(values, numbers, strict=True) if number is None]
        are_marks = len(values) > 1 and all(number != number for number in numbers)
        if not words and not are_marks and not _share_like(_PADDED_CODE, values):
            return None
        _require_labels(column, values, words, int((places >= 0).sum()))
    return [*sorted(set(map(_text, values))), *([None] if (places < 0).any() else [])]


def _share_like(pattern: re.Pattern[str], values: list[Any]) -> float:
    matches = sum(isinstance(v, str) and bool(pattern.fullmatch(v.strip())) for v in values)
    return matches / max(len(values), 1)


def _are_dates(values: list[Any]) -> bool:
    kinds = datetime.date, datetime.time, datetime.timedelta, pd.Period
    return any(isinstance(value, kinds) for value in values[:100]) or (
        _share_like(_DATE, values[:100]) > 0.5
    )


def _require_labels(column: pd.Series, values: list[Any], words: list[Any], rows: int) -> None:
    count, cure = len(values), "drop it, or if they are categories use .astype('category')"
    if count >= 20 and 0 < len(words) <= count / 10:
        raise _refusal(column, f"holds numbers, but also {words[0]!r}", "mend such values")
    if count >= 20 and words and _share_like(_FORMATTED_NUMBER, values) > 0.9:
        raise _refusal(column, f"holds numbers written as {words[0]!r}", "convert them")
    if (count >= 10 and count > 0.9 * rows) or (count >= 100 and count > 0.5 * rows):
        fault = f"looks like an identifier or free text: {count} different values in {rows} rows"
        raise _refusal(column, fault, cure)
    if count >= 100 and np.mean([len(str(value).split()) for value in values]) > 8:
        raise _refusal(column, "looks like free text", cure)


def _require_quantity(column: pd.Series) -> None:
    """Distinct whole numbers may be a measurement, so only the name can tell."""
    if len(column) >= 10 and column.is_unique:
        raise _refusal(
            column, "looks like an identifier", "drop it, or if it is a quantity use .astype(float)"
        )


def _parsed(column: pd.Series) -> np.ndarray:
    places, values = _distinct(column)
    numbers = [_number(value) for value in values]
    if None in numbers:
        word = values[numbers.index(None)]
        raise _refusal(column, f"held numbers in fit, but now holds {word!r}", "mend such values")
    return np.array([*numbers, np.nan])[places]


class FrameEncoder:
    """The numeric columns, then a flag for each one that had gaps, then the categories one-hot."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.labels: list[Hashable] = frame.columns.tolist()
        kinds = frame.dtypes.tolist()
        for place, kind in enumerate(kinds):
            if kind.kind in "iu" and _IDENTIFIER_NAME.search(str(self.labels[place])):
                _require_quantity(frame.iloc[:, place])
        found = {
            place: _categories(frame.iloc[:, place])
            for place, kind in enumerate(kinds)
            if kind.kind not in "biuf"
        }
        self._codes = {
            place: {name: code for code, name in enumerate(names)}
            for place, names in found.items()
            if names is not None
        }
        self._numeric = [place for place in range(len(kinds)) if place not in self._codes]
        stored = {getattr(kinds[place], "numpy_dtype", kinds[place]) for place in self._numeric}
        is_single = all(isinstance(kind, np.dtype) for kind in stored) and (
            np.result_type(bool, *stored) == np.float32
        )
        self._dtype = np.float32 if is_single else np.float64

        numbers = self._numbers(frame)
        self._flagged = np.flatnonzero(np.isnan(numbers).any(axis=0))
        self._fill = np.zeros(0)
        if self._numeric:
            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            self._fill = imputer.fit(numbers[sample_rows(len(frame))]).statistics_
            for place in self._flagged.tolist():  # a sample could miss their few values
                self._fill[place] = imputer.fit(numbers[:, [place]]).statistics_[0]
        sizes = [len(codes) for codes in self._codes.values()]
        self._one_hot = OneHotEncoder(
            categories=[np.arange(size) for size in sizes],
            handle_unknown="ignore",
            sparse_output=sum(sizes) > _MOST_DENSE_CATEGORIES,
            dtype=self._dtype,
        )
        self._one_hot.set_output(transform="default")
        if sizes:
            self._one_hot.fit(np.zeros((1, len(sizes)), int))

    @property
    def has_categories(self) -> bool:
        return bool(self._codes)

    def names(self) -> list[str]:
        """Of the matrix's columns."""
        numeric = [str(self.labels[place]) for place in self._numeric]
        return [
            *numeric,
            *(f"{numeric[place]} is missing" for place in self._flagged),
            *(
                f"{self.labels[place]}{' is missing' if name is None else '=' + name}"
                for place, codes in self._codes.items()
                for name in codes
            ),
        ]

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        if self._codes:
            frame = frame.iloc[:, self._numeric]
        if all(kind.kind in "biuf" for kind in frame.dtypes.tolist()):
            numbers = frame.to_numpy(self._dtype, na_value=np.nan)
        else:
            parts = [
                column.to_numpy(float, na_value=np.nan)
                if column.dtype.kind in "biuf"
                else _parsed(column)
                for _, column in frame.items()
            ]
            numbers = np.array(parts, self._dtype).T
        for place in np.flatnonzero(np.isinf(numbers).any(axis=0)):
            raise _refusal(frame.iloc[:, place], "holds infinity", "use NaN for a missing value")
        return numbers

    def transform(self, frame: Any) -> Any:
        """`frame` may also be an array with the same columns."""
        if not isinstance(frame, pd.DataFrame):
            frame = pd.DataFrame(frame.toarray() if sparse.issparse(frame) else frame)
        elif frame.columns.tolist() != self.labels:
            raise ValueError(
                "the columns must have the same names, in the same order, as in fit: "
                f"expected {self.labels}, but got {frame.columns.tolist()}"
            )
        numbers = self._numbers(frame)
        gaps = np.isnan(numbers)
        blocks = [
            np.where(gaps, self._fill.astype(self._dtype), numbers) if gaps.any() else numbers
        ]
        if len(self._flagged):
            blocks.append(gaps[:, self._flagged])
        if self._codes:
            coded = np.empty((len(frame), len(self._codes)), int, order="F")
            for index, (place, codes) in enumerate(self._codes.items()):
                places, values = _distinct(column := frame.iloc[:, place])
                known = [*_codes_of(column, values, codes), codes.get(None, -1)]
                coded[:, index] = np.array(known)[places]
            blocks.append(self._one_hot.transform(coded))
        if sparse.issparse(blocks[-1]):
            return sparse.hstack(blocks, format="csr", dtype=self._dtype)
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks, dtype=self._dtype)
