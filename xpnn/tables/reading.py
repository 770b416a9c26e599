"""One view of a table, whichever library holds it."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from xpnn.backend.dataframes import as_narwhals, column_names, library_of
from xpnn.tables.messages import BY_DTYPE, BY_HAND, listed
from xpnn.tables.spelling import is_null, number

# Up to this many rows, one call for all the cells is quicker than a call for each column.
_FEW_ROWS = 256
# From this many, a library finds the distinct values faster than Python does.
_MANY_ROWS = 5000

StoredTimes: TypeAlias = tuple[np.ndarray, np.ndarray | None]
"""NumPy's dates or durations. Dates with a zone are in UTC, and then come their local times."""


class Column(NamedTuple):
    """Row i holds `values[indices[i]]`. Every value has a row, and a null is None."""

    name: str
    indices: np.ndarray
    values: list[Any]
    declared: list[Any] | None = None
    """The categories of a categorical dtype, which may include some that have no row."""
    declaring: str = BY_DTYPE
    """How the user can declare it to hold categories."""

    def counts(self) -> np.ndarray:
        return np.bincount(self.indices, minlength=len(self.values))

    def commonest_first(self) -> list[int]:
        """Places among `values`."""
        return np.argsort(-self.counts(), kind="stable").tolist()

    def where(self, is_kept: list[bool]) -> "Column":
        """Only these values, and their rows."""
        kept = np.array(is_kept)
        indices = (kept.cumsum() - 1)[self.indices[kept[self.indices]]]
        return self._replace(indices=indices, values=list(compress(self.values, is_kept)))


class NotAValueError(ValueError, TypeError):
    """scikit-learn expects a TypeError for a dict or a list in an array."""


def _factorized(name: str, cells: list[Any]) -> Column:
    try:
        found = dict.fromkeys(cells, 0)
    except TypeError as error:
        raise NotAValueError(
            f"column {name!r} holds values that are neither numbers nor labels ({error}); "
            "each cell of the argument must be a string or a number"
        ) from None
    distinct: dict[Any, int] = {}
    for cell in found:
        found[cell] = distinct.setdefault(None if is_null(cell) else cell, len(distinct))
    return Column(name, np.fromiter(map(found.__getitem__, cells), int, len(cells)), [*distinct])


class Table(ABC):
    names: tuple[str, ...] | None
    """None for an array."""
    shape: tuple[int, int]

    @cached_property
    @abstractmethod
    def dtypes(self) -> list[np.dtype | None]:
        """How each column's numbers are stored; None where it holds anything else."""

    @property
    def is_numeric(self) -> bool:
        return all(dtype is not None for dtype in self.dtypes)

    @abstractmethod
    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """These columns, which all have a dtype, with NaN for a null. It may be the user's own."""

    @abstractmethod
    def column(self, place: int, name: str) -> Column:
        """`name` is for messages."""

    def cells(self, has_codes: bool) -> np.ndarray | None:
        """Every value as a Python object, if that is the quickest way to read them.

        `has_codes` says that some column holds categories, even if they are stored as numbers.
        """
        return None

    def times(self, place: int) -> StoredTimes | None:
        """The column, if its dtype holds dates or durations in a form that NumPy has."""
        return None


class Selection(Table):
    """Some columns of another table."""

    def __init__(self, table: Table, places: Sequence[int], names: tuple[str, ...] | None) -> None:
        self._table, self._places = table, list(places)
        self.names, self.shape = names, (table.shape[0], len(places))

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        return list(map(self._table.dtypes.__getitem__, self._places))

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return self._table.numbers([self._places[place] for place in places], dtype)

    def column(self, place: int, name: str) -> Column:
        return self._table.column(self._places[place], name)

    def cells(self, has_codes: bool) -> np.ndarray | None:
        return None if (cells := self._table.cells(has_codes)) is None else cells[:, self._places]

    def times(self, place: int) -> StoredTimes | None:
        return self._table.times(self._places[place])


class RowSelection(Table):
    """The rows of another table that a mask picks, read as if the others were never there."""

    def __init__(self, table: Table, is_kept: np.ndarray) -> None:
        self._table, self._is_kept = table, is_kept
        self.names, self.shape = table.names, (int(is_kept.sum()), table.shape[1])

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        return self._table.dtypes

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return self._table.numbers(places, dtype)[self._is_kept]

    def column(self, place: int, name: str) -> Column:
        column = self._table.column(place, name)
        used, firsts, indices, _ = np.unique_all(column.indices[self._is_kept])
        order = np.argsort(firsts)  # values are in the order in which they first appear
        values = [column.values[at] for at in used[order].tolist()]
        return column._replace(indices=np.argsort(order)[indices], values=values)

    def times(self, place: int) -> StoredTimes | None:
        if (stored := self._table.times(place)) is None:
            return None
        values, local = stored
        return values[self._is_kept], None if local is None else local[self._is_kept]


class ArrayTable(Table):
    def __init__(self, array: np.ndarray, names: tuple[str, ...] | None = None) -> None:
        self._array, self.names, self.shape = array, names, array.shape

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        if self._array.dtype.kind in "biuf":
            return [self._array.dtype] * self.shape[1]
        if self._array.dtype.kind in "mM":
            return [None] * self.shape[1]
        plain, double = {float, int, bool}.issuperset, np.dtype(float)
        if plain(map(type, self._array.flat)):
            return [double] * self.shape[1]
        return [double if plain(map(type, cells)) else None for cells in self._array.T.tolist()]

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        array = self._array if len(places) == self.shape[1] else self._array[:, places]
        try:
            return array.astype(dtype, copy=False)
        except OverflowError:  # Python's integers have no limit
            return np.vectorize(number, [dtype])(array)

    def column(self, place: int, name: str) -> Column:
        return _factorized(name, self._array[:, place].tolist())._replace(declaring=BY_HAND)

    def cells(self, has_codes: bool) -> np.ndarray | None:
        return self._array if self.shape[0] <= _FEW_ROWS and self._array.dtype == object else None

    def times(self, place: int) -> StoredTimes | None:
        return (self._array[:, place], None) if self._array.dtype.kind in "mM" else None

    def holds_only(self, kind: type) -> bool:
        return self._array.dtype == object and {kind}.issuperset(map(type, self._array.flat))


class FrameTable(Table):
    """Through narwhals."""

    def __init__(self, frame: Any) -> None:
        self.names = self._names = column_names(frame)
        self._frame = as_narwhals(frame)
        self.shape = self._frame.shape

    @cached_property
    def _schema(self) -> list[Any]:
        return list(self._frame.schema.values())

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        return [_NUMPY_DTYPES.get(type(kind).__name__) for kind in self._schema]

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        frame = self._frame if len(places) == self.shape[1] else self._frame[:, list(places)]
        if len({self.dtypes[place] for place in places}) == 1:
            return frame.to_numpy().astype(dtype, copy=False)
        return np.array([series.to_numpy() for series in frame.iter_columns()], dtype).T

    def column(self, place: int, name: str) -> Column:
        series, kind = self._frame.get_column(self._names[place]), self._schema[place]
        is_declared = kind in (nw.Categorical, nw.Enum)
        if len(series) >= _MANY_ROWS and (is_declared or kind == nw.String) and _holds_text(series):
            column = _factorized_text(name, series.cast(nw.String))
        else:
            column = _factorized(name, series.to_list())
        return column._replace(declared=_declared(series)) if is_declared else column

    def cells(self, has_codes: bool) -> np.ndarray | None:
        rows = self.shape[0]
        if rows > _FEW_ROWS or (rows > _FEW_ROWS // 32 and self.is_numeric and not has_codes):
            return None
        return np.fromiter(chain.from_iterable(self._frame.rows()), object).reshape(self.shape)

    def times(self, place: int) -> StoredTimes | None:
        if (kind := self._schema[place]) not in (nw.Datetime, nw.Duration):
            return None
        series = self._frame.get_column(self._names[place])
        is_zoned = kind == nw.Datetime and kind.time_zone is not None
        return series.to_numpy(), series.dt.replace_time_zone(None).to_numpy() if is_zoned else None


_NUMPY_DTYPES = {
    "Boolean": np.dtype(bool),
    **{name: np.dtype(name.lower()) for name in ("Float16", "Float32", "Float64")},
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("Int", "UInt")
        for bits in (8, 16, 32, 64)
    },
}


def _declared(series: Any) -> list[Any]:
    """polars' Categorical has no list of its own: all columns of a process share one."""
    if series.implementation.is_pyarrow():
        return [value for part in series.to_native().chunks for value in part.dictionary.tolist()]
    return list(series.dtype.categories) if series.dtype == nw.Enum else []


def _holds_text(series: Any) -> bool:
    """Arrow's dictionaries may hold any type."""
    return any(isinstance(value, str) for value in series.head(_FEW_ROWS).to_list())


def _factorized_text(name: str, series: Any) -> Column:
    """Within the frame's library, which spares a Python string for each row."""
    values = series.drop_nulls().unique(maintain_order=True).to_list()
    indices = series.fill_null(values[0]).replace_strict(
        values, list(range(len(values))), return_dtype=nw.Int64
    )
    if not series.null_count():
        return Column(name, indices.to_numpy(), values)
    is_gap = series.is_null().to_numpy()
    return Column(name, np.where(is_gap, len(values), indices.to_numpy()), [*values, None])


class PandasTable(Table):
    """By pandas' own methods, since narwhals reads neither its blocks nor mixed objects at once."""

    def __init__(self, frame: Any) -> None:
        self._frame, self.names, self.shape = frame, column_names(frame), frame.shape

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        kinds = self._frame.dtypes.tolist()
        if len(set(map(id, kinds))) == 1:
            return [_stored_as(kinds[0])] * len(kinds)
        return list(map(_stored_as, kinds))

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        frame = self._frame if len(places) == self.shape[1] else self._frame.iloc[:, places]
        return frame.to_numpy(dtype, na_value=np.nan)

    def column(self, place: int, name: str) -> Column:
        series = self._frame.iloc[:, place]
        try:
            indices, values = series.factorize()
        except (TypeError, NotImplementedError):
            return _factorized(name, series.tolist())
        values, is_gap = values.tolist(), indices < 0
        if is_gap.any():
            indices, values = np.where(is_gap, len(values), indices), [*values, None]
        values = [None if is_null(value) else value for value in values]  # NaN beside Arrow's null
        if series.dtype.name == "category":
            return Column(name, indices, values, series.cat.categories.tolist())
        if "dictionary<" not in series.dtype.name:
            return Column(name, indices, values)
        column = Column(name, indices, values, values)  # the whole dictionary, used or not
        return column.where((column.counts() > 0).tolist())

    def cells(self, has_codes: bool) -> np.ndarray | None:
        if self.shape[0] > _FEW_ROWS or (self.is_numeric and not has_codes):
            return None
        return self._frame.to_numpy(object)

    def times(self, place: int) -> StoredTimes | None:
        series = self._frame.iloc[:, place]
        if getattr(series.dtype, "tz", None) is not None:
            return series.dt.tz_convert(None).to_numpy(), series.dt.tz_localize(None).to_numpy()
        is_stored = isinstance(series.dtype, np.dtype) and series.dtype.kind in "mM"
        return (series.to_numpy(), None) if is_stored else None


def _stored_as(kind: Any) -> np.dtype | None:
    """Nullable and sparse dtypes wrap one of NumPy's."""
    if kind.kind not in "biuf":
        return None
    if isinstance(kind, np.dtype):
        return kind
    return kind.numpy_dtype if hasattr(kind, "numpy_dtype") else kind.subtype


def require_names(names: Sequence[str], found: Container[str]) -> None:
    if missing := [repr(name) for name in names if name not in found]:
        raise ValueError(f"X lacks columns that it had in fit: {listed(missing)}")


def as_table(x: Any, names: tuple[str, ...] | None = None) -> Table:
    """Of a two-dimensional array; or of a frame, with only these columns, in this order."""
    if 0 in x.shape:
        raise ValueError(f"X is empty: it has {x.shape[0]} samples and {x.shape[1]} columns")
    if isinstance(x, np.ndarray):
        return ArrayTable(x)
    kind = PandasTable if library_of(x) == "pandas" else FrameTable
    table = kind(x)
    if names is None or names == table.names:
        return table
    places = {name: place for place, name in enumerate(column_names(x))}
    require_names(names, places)
    return kind(as_narwhals(x)[:, [places[name] for name in names]].to_native())
