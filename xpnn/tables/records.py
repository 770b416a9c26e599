"""Tables that are held in dicts: one row, a dict of columns, or a list of rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from xpnn.backend.dataframes import as_narwhals, is_frame, library_of
from xpnn.tables.reading import ArrayTable, Column, StoredTimes, Table, as_table, require_names


def is_column(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range) or library_of(value) is not None


def as_records(x: Any) -> Mapping[Any, Any] | Sequence[Mapping[Any, Any]] | None:
    """None unless it is a dict, a list of them, or a row of a pandas frame."""
    if isinstance(x, Mapping):
        return None if sparse.issparse(x) else x  # SciPy has a matrix that is a dict
    if isinstance(x, list | tuple):
        return x if x and all(isinstance(row, Mapping) for row in x) else None
    if library_of(x) == "pandas" and not is_frame(x) and hasattr(x, "to_dict"):
        return x.to_dict() if all(isinstance(label, str) for label in x.index) else None
    return None


def _one_column(name: str, column: Any) -> Table:
    if library_of(column) is not None and not hasattr(column, "asi8"):
        if library_of(column) != "pandas":
            return as_table(as_narwhals(column).alias("column").to_frame().to_native())
        if hasattr(column, "to_frame"):
            return as_table(column.to_frame())
    if not isinstance(column, np.ndarray):
        column = np.fromiter(column, object, len(column))
    if column.ndim > 1:
        raise ValueError(f"column {name!r} has the shape {column.shape}, not one value a row")
    return as_table(column[:, None])


class RecordTable(Table):
    """With only the columns of these `names`, if any are given."""

    def __init__(self, records: Any, names: tuple[str, ...] | None = None) -> None:
        rows = [records] if isinstance(records, Mapping) else records
        keys = {str(key): key for key in dict.fromkeys(chain.from_iterable(rows))}
        self.names = names = tuple(keys) if names is None else names
        require_names(names, keys)
        if not names:
            raise ValueError("X is empty: it has 0 columns")
        # As in pandas, a key that only some rows lack is a gap in those.
        columns: list[Any] = [[row.get(keys[name]) for row in rows] for name in names]
        if rows is not records and all(is_column(value) for (value,) in columns):
            columns = [value for (value,) in columns]
        self._parts = list(map(_one_column, names, columns))
        self.shape = self._parts[0].shape[0], len(names)
        for name, part in zip(names, self._parts, strict=True):
            if part.shape[0] != self.shape[0]:
                raise ValueError(
                    f"column {name!r} has {part.shape[0]} rows, "
                    f"but column {names[0]!r} has {self.shape[0]}"
                )

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        return [_whole_or(part) for part in self._parts]

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.hstack([self._parts[place].numbers([0], dtype) for place in places])

    def column(self, place: int, name: str) -> Column:
        return self._parts[place].column(0, name)

    def times(self, place: int) -> StoredTimes | None:
        return self._parts[place].times(0)


def _whole_or(part: Table) -> np.dtype | None:
    """A list of ints is a column of integers, as in a frame, where it may be an identifier."""
    is_whole = isinstance(part, ArrayTable) and part.holds_only(int)
    return np.dtype(np.int64) if is_whole else part.dtypes[0]


def table_of(x: Any, names: tuple[str, ...] | None = None) -> Table:
    """As `as_table`, also of dicts and of a sparse matrix."""
    if (records := as_records(x)) is not None:
        return RecordTable(records, names)
    return as_table(x.toarray() if sparse.issparse(x) else x, names)
