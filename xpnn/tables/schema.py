"""What each column of a table is, and reading it so: as numbers, or as the codes of categories."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.tables import inference
from xpnn.tables.categories import UNSEEN, Categories
from xpnn.tables.medians import medians
from xpnn.tables.messages import listed, refusal, shown, warn
from xpnn.tables.reading import ArrayTable, Column, Table, as_table
from xpnn.tables.spelling import meaning, number, spelling

NO_GAPS = np.zeros(0, int)
_MANY_CATEGORIES = 1000


class Typed(NamedTuple):
    """A table's rows, read by a schema."""

    numbers: Any
    """A column for each of `Schema.numeric`, with NaN for a gap. It may be sparse."""
    gapped: np.ndarray
    """Which columns of `numbers` hold NaN."""
    codes: dict[int, np.ndarray]
    """By the column's place in the table. A row that is in no category has a negative code."""
    words: dict[int, np.ndarray]
    """By the column of `numbers`, the rows that hold a category in place of a number."""


@dataclass(frozen=True, eq=False)
class Schema:
    """A column is numeric or has categories; or both, if a stream's later rows brought words."""

    names: tuple[str, ...] | None
    """None if training was on an array, whose columns have only places."""
    width: int
    dtype: np.dtype
    numeric: np.ndarray
    """The places of the numeric columns."""
    medians: np.ndarray
    """For each numeric column; NaN if it has held no number."""
    categories: dict[int, Categories]

    def name(self, place: int) -> str:
        return f"x{place}" if self.names is None else self.names[place]

    @cached_property
    def slots(self) -> dict[int, int]:
        """From a numeric column's place in the table to its place among the numbers."""
        return {place: slot for slot, place in enumerate(self.numeric.tolist())}

    @classmethod
    def infer(cls, x: Any, is_chunk: bool = False) -> tuple["Schema", Typed]:
        """From a frame, an array or a CSR matrix. `is_chunk` says that more rows will follow."""
        if _is_numeric(x):
            dtype = np.dtype(np.float32 if x.dtype == np.float32 else np.float64)
            typed = Typed(x, _gapped(x, lambda slot: f"x{slot}"), {}, {})
            width = x.shape[1]
            return cls(None, width, dtype, np.arange(width), medians(x, typed.gapped), {}), typed
        table = as_table(x)
        columns = _columns_to_judge(table, is_chunk)
        coded = [at for at in columns if inference.holds_categories(columns[at], is_chunk)]
        numeric = np.setdiff1d(np.arange(table.shape[1]), coded)
        stored = {np.dtype(table.dtypes[place]) for place in numeric.tolist()}  # None is float64
        dtype = np.dtype(np.float32 if np.result_type(bool, *stored) == np.float32 else np.float64)
        unfilled = np.full(len(numeric), np.nan)
        schema = cls(table.names, table.shape[1], dtype, numeric, unfilled, {})
        schema = schema._with_categories_of({place: columns[place] for place in coded})
        typed = schema._read(table, columns)
        return schema._with_medians_of(typed), typed

    def grown(self, x: Any) -> tuple["Schema", Typed]:
        """With what first appears in these rows. It is this schema itself if nothing does."""
        schema = self
        if _is_numeric(x) and not self.categories:
            typed = self.read(x)
        else:
            table = self._table(x)
            columns = {
                place: table.column(place)
                for place in range(self.width)
                if place in self.categories or table.dtypes[place] is None
            }
            labels = {place: self._labels(place, column) for place, column in columns.items()}
            schema = self._with_categories_of({at: c for at, c in labels.items() if c.values})
            typed = schema._read(table, columns)
        return schema._with_medians_of(typed), typed

    def read(self, x: Any) -> Typed:
        """A frame's columns are found by name, and an array's by place."""
        if _is_numeric(x) and not self.categories:
            return Typed(x, _gapped(x, self.name), {}, {})
        table = self._table(x)
        if (cells := table.cells()) is not None:
            table = ArrayTable(cells, table.names)
        return self._read(table, {})

    def _table(self, x: Any) -> Table:
        table = as_table(x.toarray() if sparse.issparse(x) else x, self.names)
        if table.shape[1] != self.width:
            raise ValueError(f"X has {table.shape[1]} columns, but had {self.width} in fit")
        return table

    def _is_category(self, place: int, value: Any) -> bool:
        """For a value of a numeric column."""
        if place in self.categories and math.isnan(self.medians[self.slots[place]]):
            return meaning(spelling(value)) is not None  # it held only gaps before its words
        return number(value) is None

    def _labels(self, place: int, column: Column) -> Column:
        """The part of a later chunk's column that is categories."""
        column = column._replace(name=self.name(place))
        if place not in self.slots:
            return column
        is_blank = math.isnan(self.medians[self.slots[place]])
        if place not in self.categories:
            has_words = is_blank or any(number(value) is None for value in column.values)
            if not has_words or not inference.holds_categories(column, is_chunk=True):
                return column._replace(values=[])
        if is_blank:
            return column.where([meaning(spelling(value)) is not None for value in column.values])
        return column.where([number(value) is None for value in column.values])

    def _with_categories_of(self, columns: dict[int, Column]) -> "Schema":
        changed, merges, notes = {}, [], []
        for place, column in columns.items():
            before = self.categories.get(place, Categories())
            after, merged = before.grown(column)
            if merged:
                groups = [listed([shown(value) for value in group], " = ") for group in merged]
                merges.append(f"column {column.name!r}: {listed(groups)}")
            if after is not before:
                changed[place] = after
                notes += self._doubts(place, column, before, after)
        if merges:
            notes.append(
                f"Spellings of one value are taken as one category, in {'; '.join(merges)}. "
                "To keep them apart, give the column a categorical dtype."
            )
        if notes:
            warn(" ".join(notes))
        return replace(self, categories=self.categories | changed) if changed else self

    def _doubts(self, at: int, column: Column, before: Categories, after: Categories) -> list[str]:
        """About the categories that a later chunk adds."""
        had, has = len(before.spellings), len(after.spellings)
        if not had and at in self.slots and not math.isnan(self.medians[self.slots[at]]):
            return [
                f"Column {column.name!r} held numbers, and now {column.values[0]!r}. Its words "
                "become categories, and its numbers stay quantities; if those are codes too, "
                "start again with a categorical dtype."
            ]
        if had and not after.is_declared:
            inference.require_few_values(column.name, has - had, len(column.indices), is_chunk=True)
            if had < _MANY_CATEGORIES <= has:
                return [f"Column {column.name!r} has {has} categories; if it is an ID, drop it."]
        return []

    def _with_medians_of(self, typed: Typed) -> "Schema":
        """For the columns that have held no number before."""
        if not len(self.blank):
            return self
        gapped = np.flatnonzero(np.isin(self.blank, typed.gapped))
        is_all = len(self.blank) == len(self.medians)
        found = medians(typed.numbers if is_all else typed.numbers[:, self.blank], gapped)
        if np.isnan(found).all():
            return self
        filled = self.medians.copy()
        filled[self.blank] = found
        return replace(self, medians=filled)

    @cached_property
    def blank(self) -> np.ndarray:
        """Which of the numeric columns have held no number."""
        return np.flatnonzero(np.isnan(self.medians))

    def _read(self, table: Table, columns: dict[int, Column]) -> Typed:
        """`columns` are those that have been read already."""
        dtypes, places, unseen = table.dtypes, self.numeric.tolist(), list[str]()
        loose = [at for at in places if dtypes[at] is None or at in self.categories]
        codes, words = {}, {}
        with np.errstate(over="ignore"):  # what is too large for float32 is refused as infinite
            if places and not loose:
                numbers = table.numbers(places, self.dtype)
            else:
                numbers = np.empty((table.shape[0], len(places)), self.dtype)
                if stored := sorted(set(places) - set(loose)):
                    numbers[:, [self.slots[at] for at in stored]] = table.numbers(
                        stored, self.dtype
                    )
            for place in dict.fromkeys([*loose, *self.categories]):
                column = (columns.get(place) or table.column(place))._replace(name=self.name(place))
                is_label = [True] * len(column.values)
                if (slot := self.slots.get(place)) is not None:
                    is_label = [self._is_category(place, value) for value in column.values]
                    numbers[:, slot] = self._parsed(place, column, is_label)
                    if any(is_label):
                        words[slot] = np.array(is_label)[column.indices]
                if place in self.categories or any(is_label):
                    codes[place] = self._coded(place, column, is_label, unseen)
        gapped = _gapped(numbers, lambda slot: self.name(places[slot]))
        if unseen:
            warn(f"Values that training never saw count as no category: {'; '.join(unseen)}.")
        return Typed(numbers, gapped, codes, words)

    def _parsed(self, place: int, column: Column, is_label: list[bool]) -> np.ndarray:
        takes_words = place in self.categories or math.isnan(self.medians[self.slots[place]])
        if any(is_label) and not takes_words:
            word = column.values[is_label.index(True)]
            fault = f"held numbers in fit, but now holds {word!r}"
            raise refusal(column.name, fault, "mend such values")
        pairs = zip(column.values, is_label, strict=True)
        return np.array([np.nan if skip else number(value) for value, skip in pairs])[
            column.indices
        ]

    def _coded(
        self, at: int, column: Column, is_label: list[bool], unseen: list[str]
    ) -> np.ndarray:
        categories = self.categories.get(at) or Categories()
        codes = [
            categories.code(column.name, value) if reads else UNSEEN - 1
            for value, reads in zip(column.values, is_label, strict=True)
        ]
        if UNSEEN in codes:
            counts = column.counts()
            strange = sorted(np.flatnonzero(np.equal(codes, UNSEEN)), key=lambda i: -counts[i])
            values, rows = listed([shown(column.values[i]) for i in strange]), counts[strange].sum()
            unseen.append(
                f"column {column.name!r} holds {values} in {rows} row{'s' * (int(rows) > 1)}"
            )
        return np.array(codes)[column.indices]


def _is_numeric(x: Any) -> bool:
    return (isinstance(x, np.ndarray) and x.dtype.kind in "biuf") or sparse.issparse(x)


def _columns_to_judge(table: Table, is_chunk: bool) -> dict[int, Column]:
    """Those whose dtype does not settle that they are quantities."""
    whole = [at for at, kind in enumerate(table.dtypes) if kind is not None and kind.kind in "iu"]
    for place in whole:
        inference.require_no_identifier(table, place, is_chunk)
    places = [place for place, kind in enumerate(table.dtypes) if kind is None]
    if whole:
        is_long = inference.may_be_inexact(table.numbers(whole, np.dtype(float)))
        places += np.array(whole)[is_long].tolist()
    return {place: table.column(place) for place in sorted(places)}


def _gapped(numbers: Any, name: Callable[[int], str]) -> np.ndarray:
    """The columns that hold NaN. `name` gives a column's name, for the refusal of infinity."""
    is_dense = isinstance(numbers, np.ndarray)
    values = numbers if is_dense else numbers.data
    # A sum is finite if every term is. This one is NumPy's quickest, and is silent on overflow.
    if values.dtype.kind != "f" or math.isfinite(np.einsum("ij->" if is_dense else "i->", values)):
        return NO_GAPS

    def columns(found: np.ndarray) -> np.ndarray:
        return np.flatnonzero(found.any(axis=0)) if is_dense else np.unique(numbers.indices[found])

    for slot in columns(np.isinf(values)):
        fault = f"holds infinity, or a value too large for {values.dtype}"
        raise refusal(name(slot), fault, "use NaN for a missing value")
    return columns(np.isnan(values))
