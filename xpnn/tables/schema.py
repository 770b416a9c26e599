"""What each column of a table is, and reading it so: as numbers, or as the codes of categories."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.checks import named
from xpnn.parameter import DTYPES
from xpnn.tables.categories import UNSEEN, Categories
from xpnn.tables.messages import held, refusal
from xpnn.tables.reading import ArrayTable, Column, Table
from xpnn.tables.records import table_of
from xpnn.tables.spelling import meaning, number, spelling

_NO_COLUMNS = np.zeros(0, int)
NO_CATEGORY = UNSEEN - 1  # the code of a number or a gap, in a numeric column that has words
_MOST_FOR_ONE_THREAD = 8192


class Typed(NamedTuple):
    """A table's rows, read by a schema."""

    numbers: Any
    """A column for each of `Schema.numeric`, with NaN where there is no number. May be sparse."""
    gapped: np.ndarray
    """Which columns of `numbers` hold NaN."""
    codes: dict[int, np.ndarray]
    """By the column's place in the table. A row that is in no category has a negative code."""
    words: dict[int, np.ndarray]
    """By the column of `numbers`, whether each row holds a word, whose NaN is then no gap."""
    unseen: Sequence[str] = ()
    """A phrase for each column with values that are in no category."""
    guessed: Sequence[str] = ()
    """A phrase for each column with gaps that are taken for a category such as "None"."""


def is_matrix(x: Any) -> bool:
    """Whether it holds only numbers, and has no names."""
    return x.dtype.kind in "biuf" if isinstance(x, np.ndarray) else sparse.issparse(x)


def is_finite(values: np.ndarray) -> bool:
    """By one sum, so it may also be False for huge values. Neither call warns of overflow."""
    if values.size <= _MOST_FOR_ONE_THREAD:  # past this, BLAS's threads would fight the engine's
        return math.isfinite(np.vdot(values, values))
    return math.isfinite(np.einsum(values, range(values.ndim), ()))


def _held(column: Column, is_meant: list[bool]) -> str:
    part = column.where(is_meant)
    return held(column.name, [part.values[at] for at in part.commonest_first()], len(part.indices))


def _categories(description: dict[str, Any]) -> Categories:
    """JSON gives lists for tuples."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in description.items()
        if name != "place"
    }
    texts = (text for value in fields.values() if type(value) is not bool for text in value)
    if not all(isinstance(text, str | None) for text in texts):
        raise ValueError("its description of a column's categories is damaged")
    return Categories(**fields)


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

    def describe(self) -> dict[str, Any]:
        """Plain values and arrays, from which `from_description` makes the same schema."""
        return {
            "names": self.names,
            "width": self.width,
            "dtype": self.dtype.name,
            "numeric": self.numeric.copy(),
            "medians": self.medians.copy(),
            "categories": [{"place": at, **asdict(c)} for at, c in self.categories.items()],
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Schema":
        names, width = description["names"], description["width"]
        numeric, medians = np.array(description["numeric"], int), description["medians"]
        categories = {each["place"]: _categories(each) for each in description["categories"]}
        places = sorted({*numeric.tolist(), *categories})
        if (
            places != list(range(len(places)))
            or not width == len(places) == len(places if names is None else set(names))
            or not all(type(name) is str for name in names or ())
            or not numeric.shape == np.shape(medians) == np.unique(numeric).shape
        ):
            raise ValueError("its description of the table's columns is damaged")
        names = None if names is None else tuple(names)
        dtype = named("dtype", description["dtype"], DTYPES)
        return cls(names, width, dtype, numeric, np.array(medians, np.float64), categories)

    def name(self, place: int) -> str:
        return f"x{place}" if self.names is None else self.names[place]

    @cached_property
    def slots(self) -> dict[int, int]:
        """From a numeric column's place in the table to its place among the numbers."""
        return {place: slot for slot, place in enumerate(self.numeric.tolist())}

    @cached_property
    def unfilled(self) -> np.ndarray:
        """Which of the numeric columns have held no number."""
        return np.flatnonzero(np.isnan(self.medians))

    def has_numbers(self, place: int) -> bool:
        return place in self.slots and not math.isnan(self.medians[self.slots[place]])

    def reads_numbers(self, place: int) -> bool:
        """Whether the column's numbers are quantities."""
        is_replaced = place in self.categories and self.categories[place].replaces_numbers
        return self.has_numbers(place) and not is_replaced

    def words_in(self, place: int, column: Column) -> list[bool]:
        """For each value of a numeric column, whether it can only be a category."""
        if place in self.categories and not self.reads_numbers(place):
            return [meaning(spelling(value)) is not None for value in column.values]
        return [number(value) is None for value in column.values]

    def code(self, place: int, value: Any) -> int:
        """Of one value, in a column that has categories."""
        column = Column(self.name(place), _NO_COLUMNS, [value])
        if place in self.slots and not self.words_in(place, column)[0]:
            return NO_CATEGORY
        return self.categories[place].code(column.name, value)

    def table(self, x: Any) -> Table:
        """A frame's columns are found by name, and an array's by place."""
        table = table_of(x, self.names)
        if table.shape[1] != self.width:
            raise ValueError(f"X has {table.shape[1]} columns, but had {self.width} in fit")
        return table

    def column(self, table: Table, place: int) -> Column:
        return table.column(place, self.name(place))

    def read(self, x: Any) -> Typed:
        """From a frame, an array or a CSR matrix."""
        if is_matrix(x) and not self.categories and x.shape[1] == self.width:
            return Typed(x, self._gapped(x), {}, {})
        table = self.table(x)
        if (cells := table.cells(bool(self.categories))) is not None:
            table = ArrayTable(cells, table.names)
        return self.read_table(table, {})

    def read_table(self, table: Table, columns: dict[int, Column]) -> Typed:
        """`columns` are those that the caller has read already."""
        dtypes, codes, words = table.dtypes, {}, {}
        unseen, guessed = list[str](), list[str]()
        others = sorted({at for at, kind in enumerate(dtypes) if kind is None} | {*self.categories})
        with np.errstate(over="ignore"):  # what is too large for float32 is refused as infinite
            numbers = self._stored_numbers(table, set(others))
            for place in others:
                column, is_word = columns.get(place) or self.column(table, place), None
                if (slot := self.slots.get(place)) is not None:
                    is_word = self.words_in(place, column)
                    numbers[:, slot] = self._parsed(place, column, is_word)
                    if any(is_word):
                        words[slot] = np.array(is_word)[column.indices]
                if place in self.categories or slot in words:
                    codes[place] = self._codes(place, column, is_word, unseen, guessed)
        return Typed(numbers, self._gapped(numbers), codes, words, unseen, guessed)

    def _stored_numbers(self, table: Table, others: set[int]) -> np.ndarray:
        """The numeric columns, with room left for any that are among `others`."""
        places = [at for at in self.slots if at not in others] if others else range(self.width)
        if places and len(places) == len(self.numeric):
            return table.numbers(places, self.dtype)
        numbers = np.empty((table.shape[0], len(self.numeric)), self.dtype)
        if places:
            numbers[:, [self.slots[place] for place in places]] = table.numbers(places, self.dtype)
        return numbers

    def _parsed(self, place: int, column: Column, is_word: list[bool]) -> np.ndarray:
        if any(is_word) and self.has_numbers(place) and place not in self.categories:
            fault = f"held numbers in fit, but now holds {column.values[is_word.index(True)]!r}"
            raise refusal(column.name, fault, "mend such values")
        pairs = zip(column.values, is_word, strict=True)
        numbers = [np.nan if skips else number(value) for value, skips in pairs]
        return np.array(numbers)[column.indices]

    def _codes(
        self,
        place: int,
        column: Column,
        is_word: list[bool] | None,
        unseen: list[str],
        guessed: list[str],
    ) -> np.ndarray:
        """Adds to `unseen` and `guessed`, which are those of `Typed`."""
        categories = self.categories.get(place) or Categories()
        codes = [
            categories.code(column.name, value) if is_word is None or is_word[at] else NO_CATEGORY
            for at, value in enumerate(column.values)
        ]
        if UNSEEN in codes:
            unseen.append(_held(column, [code == UNSEEN for code in codes]))
        for doubtful in categories.doubtful_gaps:
            pairs = zip(column.values, codes, strict=True)
            is_guess = [code == doubtful and categories.is_guess(v, code) for v, code in pairs]
            if any(is_guess):
                label = categories.spellings[doubtful]
                guessed.append(f"{_held(column, is_guess)}, taken for {label!r}")
        return np.array(codes)[column.indices]

    def _gapped(self, numbers: Any) -> np.ndarray:
        """The columns that hold NaN. Infinity is refused."""
        is_dense = isinstance(numbers, np.ndarray)
        values = numbers if is_dense else numbers.data
        if values.dtype.kind != "f" or is_finite(values):
            return _NO_COLUMNS

        def columns(is_found: np.ndarray) -> np.ndarray:
            if is_dense:
                return np.flatnonzero(is_found.any(axis=0))
            return np.unique(numbers.indices[is_found])

        for slot in columns(np.isinf(values)):
            fault = f"holds infinity, or a value too large for {values.dtype}"
            raise refusal(self.name(self.numeric[slot]), fault, "use NaN for a missing value")
        return columns(np.isnan(values))
