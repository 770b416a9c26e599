"""Reading a few rows cell by cell, which spares the fixed cost of each column of a table."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from xpnn.tables.calendar import Calendar
from xpnn.tables.categories import UNSEEN, Categories
from xpnn.tables.schema import Schema
from xpnn.tables.spelling import is_null, number
from xpnn.tables.times import time_of

_NUMBERS = frozenset((float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32))
_LABELS = _NUMBERS | {str, np.str_, np.bool_}
_MOST_REMEMBERED = 1 << 16


class Unusual(Exception):
    """The row has something that only the general path can read, or can name the fault in."""


def _getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    return itemgetter(*keys) if len(keys) > 1 else lambda row: [row[key] for key in keys]


class _Codes(dict[Any, int]):
    """Text is its own key. Other values go with their type, since True equals 1."""

    def __init__(self, name: str, categories: Categories) -> None:
        self._name, self._categories = name, categories

    def __missing__(self, value: Any) -> int:
        if type(value) not in _LABELS and not (np.ndim(value) == 0 and is_null(value)):
            raise Unusual
        value = None if is_null(value) else value
        key = value if type(value) is str or value is None else (type(value), value)
        if (code := self.get(key)) is None:
            categories = self._categories
            code = categories.code(self._name, value)
            if code in categories.doubtful_gaps and categories.is_guess(value, code):
                raise Unusual
            if code != UNSEEN and len(self) < _MOST_REMEMBERED:  # so it keeps no stranger's data
                self[key] = code
        return code


def _number(value: Any) -> float:
    if np.ndim(value) or (found := number(None if is_null(value) else value)) is None:
        raise Unusual
    return found


class RowReader:
    """`keys` find the cells of a row: those of the schema's columns, and then the dates."""

    def __init__(self, schema: Schema, calendars: Sequence[Calendar], keys: Sequence[Any]) -> None:
        self._numbers = _getter([keys[place] for place in schema.numeric.tolist()])
        self.labels = _getter([keys[place] for place in schema.categories])
        self._codes = [_Codes(schema.name(at), each) for at, each in schema.categories.items()]
        self._dates = list(zip(keys[schema.width :], calendars, strict=True))

    def read(self, row: Any) -> tuple[list[Any], list[int]]:
        """The numbers, in which None is a gap too, and the codes."""
        numbers = [*self._numbers(row)]
        if not _NUMBERS.issuperset(map(type, numbers)):
            numbers = [value if type(value) in _NUMBERS else _number(value) for value in numbers]
        for key, calendar in self._dates:
            kind, seconds, _ = time_of(row[key], calendar.order)
            if kind not in (None, calendar.kind):
                raise Unusual
            numbers += calendar.parts(seconds, math) if kind else [None] * len(calendar.names)
        return numbers, list(map(dict.__getitem__, self._codes, self.labels(row)))
