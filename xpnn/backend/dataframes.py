"""The frames and series of pandas, polars and Arrow, without importing any of them."""

import re
import sys
from typing import Any

import numpy as np

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def library_of(value: Any) -> str | None:
    """The name of the package, for a frame, a series or an array of one of the three.

    A LazyFrame is refused, since its query could give its rows in another order than y's.
    """
    if type(value) is np.ndarray:
        return None
    for kind in type(value).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "polars", "pyarrow"):
            if kind.__name__ == "LazyFrame":
                raise TypeError("a LazyFrame holds no rows until it is run; pass frame.collect()")
            return library if hasattr(kind, "__len__") else None
    return None


def is_frame(value: Any) -> bool:
    return library_of(value) is not None and hasattr(type(value), "columns")


def without_index(value: Any) -> Any:
    """pandas' unnamed index is a column in Arrow and in Parquet, but is no more a feature there."""
    library = library_of(value)
    if library == "pandas" or not is_frame(value):
        return value
    names = value.column_names if library == "pyarrow" else value.columns
    kept = [at for at, name in enumerate(names) if not _UNNAMED_INDEX.fullmatch(name)]
    if len(kept) == len(names):
        return value
    return value.select(kept) if library == "pyarrow" else value[:, kept]


def as_narwhals(value: Any) -> Any:
    """The frame or the series in narwhals' wrapper."""
    import narwhals.stable.v2 as nw  # slow to import

    if library_of(value) == "pyarrow":
        arrow = sys.modules["pyarrow"]
        if isinstance(value, arrow.Array):
            value = arrow.chunked_array([value])
        elif isinstance(value, arrow.RecordBatch):
            value = arrow.Table.from_batches([value])
    return nw.from_native(without_index(value), allow_series=True)


def labels_of(frame: Any) -> list[str]:
    """As text, since pandas alone allows labels of other types. They may repeat."""
    library = library_of(frame)
    if library == "pandas":
        return list(map(str, frame.columns.tolist()))
    frame = without_index(frame)
    return list(frame.column_names if library == "pyarrow" else frame.columns)


def column_names(frame: Any) -> tuple[str, ...]:
    names = tuple(labels_of(frame))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"several columns are named {twice!r}; give each a name of its own")
    return names


def _series_to_numpy(series: Any) -> np.ndarray:
    """Of a series in narwhals' wrapper. A null is NaN among numbers, and else None."""
    kind = series.dtype
    if kind.is_integer() or kind.is_float() or kind.is_temporal() or kind.is_nested():
        array = series.to_numpy()
        return np.array(array.tolist()) if array.dtype == object and kind.is_nested() else array
    if str(kind) == "Boolean" and not series.null_count():
        return series.to_numpy()
    # Arrow's own conversion gives a dictionary's nulls the value of a category.
    cells = series.to_list()
    is_plain = set(map(type, cells)) <= {bool, int, float}
    return np.array(cells) if is_plain else np.fromiter(cells, object, len(cells))


def to_numpy(value: Any) -> np.ndarray:
    """Of a frame, a series or an array of polars or Arrow."""
    wrapped = as_narwhals(value)
    if not is_frame(value):
        return _series_to_numpy(wrapped)
    if not wrapped.columns:
        return np.empty(wrapped.shape)
    if all(kind.is_integer() or kind.is_float() for kind in wrapped.schema.values()):
        return wrapped.to_numpy()
    for name, kind in wrapped.schema.items():
        if kind.is_temporal():
            raise TypeError(f"column {name!r} holds dates or times; derive numbers from it")
    return np.column_stack([_series_to_numpy(series) for series in wrapped.iter_columns()])
