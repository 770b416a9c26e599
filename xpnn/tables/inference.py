"""Whether a column holds quantities or categories, or nothing that a model can learn from."""

import datetime
import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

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
_FORMATTED_NUMBER = re.compile(r"[-+]?[$€£¥]? ?\d[\d,.]* ?[%€]?")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$|^Unnamed: 0$|^$")
_DECLARE = "drop it, or if they are categories give it a categorical dtype"
_EXACT_INTEGERS = 2**53


def _enough_to_judge(is_chunk: bool) -> int:
    """How many distinct values may mark an identifier. A stream's first rows often all differ."""
    return 100 if is_chunk else 10


def columns_to_judge(table: Table, is_chunk: bool) -> dict[int, Column]:
    """Those whose dtype does not settle that they are quantities."""
    names = table.names or [f"x{place}" for place in range(table.shape[1])]
    whole = [at for at, kind in enumerate(table.dtypes) if kind is not None and kind.kind in "iu"]
    for place in whole:
        if _IDENTIFIER_NAME.search(names[place]) and table.shape[0] >= _enough_to_judge(is_chunk):
            _require_no_identifier(table.column(place, names[place]))
    places = [place for place, kind in enumerate(table.dtypes) if kind is None]
    if whole:
        is_long = (np.abs(table.numbers(whole, np.dtype(float))) >= _EXACT_INTEGERS).any(axis=0)
        places += np.array(whole)[is_long].tolist()
    return {place: table.column(place, names[place]) for place in sorted(places)}


def holds_categories(column: Column, is_chunk: bool) -> bool:
    """False for numbers in any form. Refuses what is neither."""
    if column.declared is not None:
        return True
    values = [value for value in column.values if value is not None]
    if any(isinstance(value, complex | np.complexfloating) for value in values[:100]):
        raise refusal(column.name, "holds complex numbers")
    if _are_dates(values[:100]):
        cure = "drop it, or derive numbers such as its year"
        raise refusal(column.name, "holds dates or times", cure)
    numbers = [number(value) for value in column.values]
    is_filled = [found is None or found == found for found in numbers]
    if not any(is_filled):  # "None" beside "?" tells two things apart
        return _count_meanings(values) > 1
    words = [value for value, found in zip(column.values, numbers, strict=True) if found is None]
    values = list(compress(column.values, is_filled))
    is_coded = _share_like(_PADDED_CODE, values) or _floats_would_merge(values)
    if not words and not is_coded and not all(map(is_boolean_word, values)):
        return False
    _require_no_numbers(column.name, values, words)
    rows = int(column.counts()[is_filled].sum())
    require_few_values(column.name, _count_meanings(values), rows, is_chunk)
    if len(values) >= 100 and np.mean([len(str(value).split()) for value in values]) > 8:
        raise refusal(column.name, "looks like free text", _DECLARE)
    return True


def require_few_values(name: str, count: int, rows: int, is_chunk: bool) -> None:
    is_nearly_unique = count >= _enough_to_judge(is_chunk) and count > 0.9 * rows
    if is_nearly_unique or (not is_chunk and count >= 100 and count > 0.5 * rows):
        fault = f"looks like an identifier or free text: {count} different values in {rows} rows"
        raise refusal(name, fault, _DECLARE)


def _require_no_identifier(column: Column) -> None:
    """Distinct whole numbers may be a measurement, so only the name can tell."""
    if len(column.values) == len(column.indices) and None not in column.values:
        cure = "drop it, or if it is a quantity make it a column of floats"
        raise refusal(column.name, "looks like an identifier", cure)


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


def _are_dates(values: Sequence[Any]) -> bool:
    if any(isinstance(value, _DATE_TYPES) or type(value).__name__ == "Period" for value in values):
        return True
    return _share_like(_DATE, [v for v in values if meaning(spelling(v)) is not None]) > 0.5


def _require_no_numbers(name: str, values: Sequence[Any], words: Sequence[Any]) -> None:
    if len(values) < 20 or not words:
        return
    if len(words) <= len(values) / 10:
        raise refusal(name, f"holds numbers, but also {words[0]!r}", "mend such values")
    if _share_like(_FORMATTED_NUMBER, values) > 0.9:
        raise refusal(name, f"holds numbers written as {words[0]!r}", "convert them")
