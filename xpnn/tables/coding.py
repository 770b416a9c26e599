"""From a table, as it comes, to numbers with their gaps and the codes of categories."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from xpnn.backend.dataframes import is_frame
from xpnn.caller import warn
from xpnn.tables.calendar import Calendar
from xpnn.tables.categories import UNSEEN
from xpnn.tables.fitting import schema_of
from xpnn.tables.kinds import column_kinds, declared_places
from xpnn.tables.messages import BY_KEYWORD, doubts, held
from xpnn.tables.reading import RowSelection, Selection, Table
from xpnn.tables.records import as_records, table_of
from xpnn.tables.rows import RowReader, Unusual
from xpnn.tables.schema import Schema, Typed, is_finite
from xpnn.tables.spelling import is_null
from xpnn.tables.times import stored_times, times_of

_FEW_ROWS = 128
_ROW_FAULTS = Unusual, KeyError, TypeError, ValueError, OverflowError


def has_names(x: Any) -> bool:
    """Whether it is a frame, or is held in dicts."""
    return type(x) is dict or is_frame(x) or as_records(x) is not None


def require_equal_lengths(*counts: int) -> None:
    """In scikit-learn's words."""
    if len(set(counts)) > 1:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: {[*counts]}")


def _all_names(names: tuple[str, ...] | None, width: int) -> tuple[str, ...]:
    return names or tuple(f"x{place}" for place in range(width))


@dataclass(frozen=True, eq=False)
class Coder:
    """Its matrix has the numbers, with NaN for a gap; the parts of dates; and then the codes."""

    names: tuple[str, ...] | None
    """Of all the table's columns. None for an array."""
    width: int
    used: tuple[int, ...]
    """The places of the schema's columns, and then of the dates. The others are left out."""
    schema: Schema
    calendars: tuple[Calendar, ...]
    complete: np.ndarray
    """For each column of the matrix, whether training had no gap in it."""

    @classmethod
    def fit(
        cls, x: Any, categorical_features: Any = None, is_kept: np.ndarray | None = None
    ) -> tuple[np.ndarray, "Coder"]:
        """The matrix and its coder, from a frame, dicts, an array or a sparse matrix.

        `is_kept` has a flag for each row. Neither shows any trace of the other rows.
        """
        table = table_of(x)
        if is_kept is not None:
            require_equal_lengths(table.shape[0], len(is_kept))
            table = table if is_kept.all() else RowSelection(table, is_kept)
        names = _all_names(table.names, width := table.shape[1])
        found = column_kinds(
            table, names, declared_places(categorical_features, names, bool(table.names))
        )
        faults = "; ".join(f"{names[at]!r} {fault}" for at, fault in found.left_out.items())
        if len(found.left_out) == width:
            raise ValueError(f"X has no column to learn from: {faults}. To use one, {BY_KEYWORD}")
        if faults:
            warn(f"These columns are left out: {faults}. To use one as categories, {BY_KEYWORD}.")
        kept = [at for at in range(width) if at not in found.left_out and at not in found.seconds]
        columns = {
            at: found.columns[place] for at, place in enumerate(kept) if place in found.columns
        }
        coded = {at for at, place in enumerate(kept) if place in found.coded}
        part = Selection(table, kept, tuple(names[place] for place in kept))
        schema, typed = schema_of(part, columns, coded, False, np.dtype(float), takes_many=True)
        used, calendars = (*kept, *found.calendars), tuple(found.calendars.values())
        coder = cls(table.names, width, used, schema, calendars, np.zeros(0, bool))
        matrix = coder._matrix(typed, list(found.seconds.values()))
        return matrix, replace(coder, complete=~np.isnan(matrix.max(axis=0)))

    @cached_property
    def sizes(self) -> list[int]:
        """How many categories each of the last columns of the matrix has."""
        return [len(categories.spellings) for categories in self.schema.categories.values()]

    @cached_property
    def places(self) -> np.ndarray:
        """For each column of the matrix, the place of the table's column that it comes from."""
        dates = [
            [at] * len(each.names) for at, each in enumerate(self.calendars, self.schema.width)
        ]
        return np.array(self.used)[[*self.schema.numeric, *chain(*dates), *self.schema.categories]]

    @cached_property
    def used_names(self) -> tuple[str, ...]:
        return tuple(self.names[at] if self.names else f"x{at}" for at in self.used)

    def transform(self, x: Any) -> np.ndarray:
        """Columns are found by name, and others are ignored. An array's go by their places."""
        if type(x) is dict and (matrix := self._of_rows([x], self._by_name)) is not None:
            return matrix
        if (records := as_records(x)) is not None:
            rows = [dict(records)] if isinstance(records, Mapping) else records
            is_few = type(x) is not dict and len(rows) <= _FEW_ROWS
            if is_few and (matrix := self._of_rows(rows, self._by_name)) is not None:
                return matrix
        table = self._used_part(x, is_named=records is not None or bool(self.names and is_frame(x)))
        cells = table.cells(bool(self.sizes)) if table.shape[0] <= _FEW_ROWS else None
        matrix = None if cells is None else self._of_rows(cells.tolist(), self._by_place)
        return self._of_table(table) if matrix is None else matrix

    def _used_part(self, x: Any, is_named: bool) -> Table:
        if is_named:
            return table_of(x, self.used_names)
        if (table := table_of(x)).shape[1] != self.width:
            raise ValueError(f"X has {table.shape[1]} columns, but had {self.width} in fit")
        return Selection(table, self.used, self.used_names)

    @cached_property
    def _by_name(self) -> RowReader:
        return RowReader(self.schema, self.calendars, self.used_names)

    @cached_property
    def _by_place(self) -> RowReader:
        return RowReader(self.schema, self.calendars, range(len(self.used)))

    def _of_rows(self, rows: Sequence[Any], reader: RowReader) -> np.ndarray | None:
        """None for what the general path must deal with."""
        cells, unseen = [], []
        try:
            for row in rows:
                numbers, codes = reader.read(row)
                cells.append(numbers + codes)
                if UNSEEN in codes:
                    if len(rows) > 1:
                        return None
                    labels = zip(self.schema.categories, reader.labels(row), codes, strict=True)
                    unseen = [
                        held(self.schema.name(place), [None if is_null(label) else label], 1)
                        for place, label, code in labels
                        if code == UNSEEN
                    ]
            matrix = np.array(cells, float)
        except _ROW_FAULTS:
            return None
        if not is_finite(matrix):
            if math.inf in np.abs(matrix):
                return None
            self._warn(matrix, unseen, ())
        elif unseen:
            self._warn(matrix, unseen, ())
        return matrix

    def _of_table(self, table: Table) -> np.ndarray:
        count, seconds = self.schema.width, []
        typed = self.schema.read_table(Selection(table, range(count), self.schema.names), {})
        for place, calendar in enumerate(self.calendars, count):
            name, times = self.used_names[place], stored_times(table, place)
            times = times or times_of(table.column(place, name), calendar.order)
            calendar.require_kind(name, times)
            seconds.append(times.seconds)
        matrix = self._matrix(typed, seconds)
        if typed.unseen or typed.guessed or len(typed.gapped) or seconds:
            self._warn(matrix, typed.unseen, typed.guessed)
        return matrix

    def _matrix(self, typed: Typed, seconds: Sequence[np.ndarray]) -> np.ndarray:
        rows, first = typed.numbers.shape
        matrix = np.empty((rows, len(self.places)))
        matrix[:, :first] = typed.numbers
        pairs = zip(self.calendars, seconds, strict=True)
        parts = chain.from_iterable(calendar.parts(values, np) for calendar, values in pairs)
        codes = (np.maximum(typed.codes[place], UNSEEN) for place in self.schema.categories)
        for column, values in enumerate(chain(parts, codes), first):
            matrix[:, column] = values
        return matrix

    def _warn(self, matrix: np.ndarray, unseen: Sequence[str], guessed: Sequence[str]) -> None:
        is_new, gaps = np.isnan(matrix) & self.complete, {}
        if np.count_nonzero(is_new):
            names = dict(zip(self.used, self.used_names, strict=True))
            pairs = zip(self.places.tolist(), is_new.sum(axis=0).tolist(), strict=True)
            gaps = {names[place]: rows for place, rows in pairs}
        if unseen or guessed or gaps:
            warn(doubts(unseen, guessed, gaps))

    def describe(self) -> dict[str, Any]:
        """Plain values and arrays, from which `from_description` makes the same coder."""
        return {
            "names": self.names,
            "width": self.width,
            "used": np.array(self.used, np.int64),
            "schema": self.schema.describe(),
            "calendars": [asdict(calendar) for calendar in self.calendars],
            "complete": self.complete.copy(),
        }

    @classmethod
    def from_description(cls, form: dict[str, Any]) -> "Coder":
        names, used = form["names"] and tuple(form["names"]), tuple(form["used"].tolist())
        schema = Schema.from_description(form["schema"])
        calendars = tuple(Calendar(**each) for each in form["calendars"])
        coder = cls(names, form["width"], used, schema, calendars, np.array(form["complete"], bool))
        if (
            len(set(used)) != schema.width + len(calendars)
            or not 0 <= min(used) <= max(used) < coder.width
            or coder.used_names[: schema.width] != schema.names
            or coder.complete.shape != coder.places.shape
        ):
            raise ValueError("its description of the table's columns is damaged")
        return coder

    def __reduce__(self) -> tuple[Any, ...]:
        return Coder.from_description, (self.describe(),)
