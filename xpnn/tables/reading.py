"""One view of a table, whichever library holds it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from xpnn.backend.dataframes import as_narwhals, column_names, library_of
from xpnn.tables.messages import listed
from xpnn.tables.spelling import is_null

# Up to this many rows, one call for all the cells is quicker than a call for each column.
_FEW_ROWS = 256
# From this many, a library finds the distinct values faster than Python does.
_MANY_ROWS = 5000


class Column(NamedTuple):
    """Row i holds `values[indices[i]]`. Every value has a row, and a null is None."""

    name: str
    indices: np.ndarray
    values: list[Any]
    declared: list[Any] | None = None
    """The categories of a categorical dtype, which may include some that have no row."""
    is_in_frame: bool = True
    """If not, the user cannot give it a categorical dtype."""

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

    def cells(self) -> np.ndarray | None:
        """Every value as a Python object, if that is the quickest way to read them."""
        return None


class ArrayTable(Table):
    def __init__(self, array: np.ndarray, names: tuple[str, ...] | None = None) -> None:
        self._array, self.names, self.shape = array, names, array.shape

    @cached_property
    def dtypes(self) -> list[np.dtype | None]:
        if self._array.dtype.kind in "biuf":
            return [self._array.dtype] * self.shape[1]
        plain, double = {float, int, bool}.issuperset, np.dtype(float)
        if plain(map(type, self._array.flat)):
            return [double] * self.shape[1]
        return [double if plain(map(type, cells)) else None for cells in self._array.T.tolist()]

    def numbers(self, places: Sequence[int], dtype: np.dtype) -> np.ndarray:
        array = self._array if len(places) == self.shape[1] else self._array[:, places]
        return array.astype(dtype, copy=False)

    def column(self, place: int, name: str) -> Column:
        return _factorized(name, self._array[:, place].tolist())._replace(is_in_frame=False)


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

    def cells(self) -> np.ndarray | None:
        rows = self.shape[0]
        if rows > _FEW_ROWS or (rows > _FEW_ROWS // 32 and self.is_numeric):
            return None
        return np.fromiter(chain.from_iterable(self._frame.rows()), object).reshape(self.shape)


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

    def cells(self) -> np.ndarray | None:
        if self.shape[0] > _FEW_ROWS or self.is_numeric:
            return None
        return self._frame.to_numpy(object)


def _stored_as(kind: Any) -> np.dtype | None:
    """Nullable and sparse dtypes wrap one of NumPy's."""
    if kind.kind not in "biuf":
        return None
    if isinstance(kind, np.dtype):
        return kind
    return kind.numpy_dtype if hasattr(kind, "numpy_dtype") else kind.subtype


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
    if missing := [repr(name) for name in names if name not in places]:
        raise ValueError(f"X lacks columns that it had in fit: {listed(missing)}")
    return kind(as_narwhals(x)[:, [places[name] for name in names]].to_native())
