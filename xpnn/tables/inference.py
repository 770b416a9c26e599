"""Whether a column holds quantities or categories, or nothing that a model can learn from."""

import datetime
import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from xpnn.caller import warn
from xpnn.tables.messages import refusal
from xpnn.tables.reading import Column, Table
from xpnn.tables.spelling import is_boolean_word, meaning, number, spelling

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4}|\d\d?\.\d\d?\.\d{4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d\d?:.*)?"
    r"|\d\d?:\d\d:\d\d(\.\d+)?"
)
_DATE_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
_PADDED_CODE = re.compile(r"0\d+")  # such as a postcode, which is no quantity
_LONG_INTEGER = re.compile(r"-?\d{16,40}")
_FORMATTED_NUMBER = re.compile(r"[-+]?[$€£¥]? ?(\d[\d,.]*|\d{1,3}([\s']\d{3})+[.,]\d+) ?[%€]?")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$|^Unnamed: 0$|^$")
_COUNTER_NAME = re.compile(
    r"^(?i:index|idx|level_0|row|order|serial|key|[pu]id|no\.?|#)$|^(?i:id)[ _.-]"
    r"|(?i:row|record|serial|order|invoice|case|customer|account)[ _.-]?(?i:id|no|nr|num|number)$"
)
_PADDED_FRACTION = re.compile(r"(\d+\.\d*[1-9])0+")
_EXACT_INTEGERS = 2**53

# How many distinct values mark an identifier. Among some thousands of categories, a hundred rows
# often all differ, so in a chunk they are only suspect.
_ENOUGH_IN_TABLE, _SUSPECT_IN_CHUNK, _ENOUGH_IN_CHUNK = 10, 100, 1000
_MANY_WORDS = 5000


class UnlearnableError(ValueError):
    """Of a column whose values say nothing of other rows, so that a model can do without it."""

    def __init__(self, message: str, fault: str = "") -> None:
        super().__init__(message)
        self.fault = fault


def _unlearnable(column: Column, fault: str, cure: str | None = None) -> UnlearnableError:
    cure = cure or f"drop it, or if they are categories {column.declaring}"
    return UnlearnableError(str(refusal(column.name, fault, cure)), fault)


def is_row_number(table: Table, place: int, name: str) -> bool:
    """Whole numbers of any type that nearly all differ, under a name for such things.

    It goes further than `columns_to_judge`, since it leads only to a warning.
    """
    if not (_IDENTIFIER_NAME.search(name) or _COUNTER_NAME.search(name)):
        return False
    values = table.column(place, name).values
    if len(values) < _ENOUGH_IN_TABLE or len(values) <= 0.99 * table.shape[0]:
        return False
    return all((spelling(value) or "0").strip().isdigit() for value in values[:_MANY_WORDS])


def doubtful_places(table: Table) -> list[int]:
    """Of the columns whose dtype does not settle that they are quantities."""
    places = [place for place, kind in enumerate(table.dtypes) if kind is None]
    if whole := [at for at, kind in enumerate(table.dtypes) if kind in (np.int64, np.uint64)]:
        numbers = table.numbers(whole, np.dtype(float))
        largest = np.fmax(np.fmax.reduce(numbers), -np.fmin.reduce(numbers))
        places += np.array(whole)[largest >= _EXACT_INTEGERS].tolist()
    return sorted(places)


def columns_to_judge(table: Table, is_chunk: bool) -> dict[int, Column]:
    """Those of `doubtful_places`."""
    names = table.names or [f"x{place}" for place in range(table.shape[1])]
    for place, (name, kind) in enumerate(zip(names, table.dtypes, strict=True)):
        if kind is not None and kind.kind in "iu" and _IDENTIFIER_NAME.search(name):
            _require_no_identifier(table.column(place, name), is_chunk)
    return {place: table.column(place, names[place]) for place in doubtful_places(table)}


def holds_categories(column: Column, is_chunk: bool, takes_many: bool = False) -> bool:
    """False for numbers in any form. Refuses what is neither.

    `takes_many` says that the model can learn from categories of a few rows each.
    """
    if column.declared is not None:
        return True
    values = [value for value in column.values if value is not None]
    if any(isinstance(value, complex | np.complexfloating) for value in values[:100]):
        raise refusal(column.name, "holds complex numbers")
    if holds_dates(column):
        cure = "drop it, derive numbers such as its year, or use a Tabular estimator"
        raise refusal(column.name, "holds dates or times", cure)
    if len(values) > _MANY_WORDS and all(number(v) is None for v in values[:_MANY_WORDS]):
        # Plain identifiers are found without looking into each one.
        _require_no_numbers(column, values[:_MANY_WORDS], values[:_MANY_WORDS])
        require_few_values(column, len(values), len(column.indices), is_chunk, takes_many=True)
    numbers = [number(value) for value in column.values]
    is_filled = [found is None or found == found for found in numbers]
    if not any(is_filled):  # "None" beside "?" tells two things apart
        return _count_meanings(values) > 1
    words = [value for value, found in zip(column.values, numbers, strict=True) if found is None]
    values = list(compress(column.values, is_filled))
    if not words and not are_codes(values) and not all(map(is_boolean_word, values)):
        return False
    _require_no_numbers(column, values, words)
    rows = int(column.counts()[is_filled].sum())
    require_few_values(column, _count_meanings(values), rows, is_chunk, takes_many)
    if len(values) >= 100 and np.mean([len(str(value).split()) for value in values]) > 8:
        raise _unlearnable(column, "looks like free text")
    return True


def are_codes(values: Sequence[Any]) -> bool:
    """Whether these numbers are no quantities."""
    return _share_like(_PADDED_CODE, values) > 0 or _floats_would_merge(values)


def versions_alike(column: Column) -> tuple[str, str] | None:
    """Two texts such as "3.1" and "3.10", which are one quantity but may be two versions."""
    texts = dict.fromkeys(value.strip() for value in column.values if isinstance(value, str))
    matches = (_PADDED_FRACTION.fullmatch(text) for text in texts if text.endswith("0"))
    return next(((found[1], found[0]) for found in matches if found and found[1] in texts), None)


def require_few_values(
    column: Column, count: int, rows: int, is_chunk: bool, takes_many: bool = False
) -> None:
    if is_chunk:
        is_many = count >= _ENOUGH_IN_CHUNK and count > 0.99 * rows
    else:
        share = 0.5 if count >= 100 and not takes_many else 0.9
        is_many = count >= _ENOUGH_IN_TABLE and count > share * rows
    if is_many:
        fault = f"looks like an identifier or free text: {count} different values in {rows} rows"
        raise _unlearnable(column, fault)


def suspicion_of(column: Column) -> str | None:
    """That a stream's first rows are identifiers."""
    rows = len(column.indices)
    if len(column.values) == rows >= _SUSPECT_IN_CHUNK:
        return f"Column {column.name!r} differs in all {rows} rows; drop it if it identifies rows."
    return None


def _require_no_identifier(column: Column, is_chunk: bool) -> None:
    """Distinct whole numbers may be a measurement, so only the name can tell."""
    rows = len(column.indices)
    if len(column.values) < rows or None in column.values:
        return
    if rows >= (_ENOUGH_IN_CHUNK if is_chunk else _ENOUGH_IN_TABLE):
        cure = "drop it, or if it is a quantity make it a column of floats"
        raise _unlearnable(column, "looks like an identifier", cure)
    if suspicion := suspicion_of(column):
        warn(suspicion)


def _floats_would_merge(values: Sequence[Any]) -> bool:
    """Such integers, card numbers for one, are codes."""
    long = {
        int(value)
        for value in values
        if not isinstance(value, float) and _LONG_INTEGER.fullmatch(str(value).strip())
    }
    return len(set(map(float, long))) < len(long)


def _count_meanings(values: Sequence[Any]) -> int:
    return len({meaning(spelling(value)) for value in values})


def _share_like(pattern: re.Pattern[str], values: Sequence[Any]) -> float:
    matches = sum(isinstance(v, str) and bool(pattern.fullmatch(v.strip())) for v in values)
    return matches / max(len(values), 1)


def holds_dates(column: Column) -> bool:
    values = [value for value in column.values[:101] if value is not None]
    if any(isinstance(value, _DATE_TYPES) or type(value).__name__ == "Period" for value in values):
        return True
    return _share_like(_DATE, [v for v in values if meaning(spelling(v)) is not None]) > 0.5


def _require_no_numbers(column: Column, values: Sequence[Any], words: Sequence[Any]) -> None:
    if len(values) < 20 or not words:
        return
    if len(words) <= len(values) / 10:
        cure = f"mend such values, or if they are all labels {column.declaring}"
        raise refusal(column.name, f"holds numbers, but also {words[0]!r}", cure)
    if _share_like(_FORMATTED_NUMBER, values) > 0.9:
        raise refusal(column.name, f"holds numbers written as {words[0]!r}", "convert them")
