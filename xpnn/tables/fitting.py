"""Learning a schema from a table's first rows, and adding to it from later ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from xpnn.caller import warn
from xpnn.tables import inference
from xpnn.tables.categories import Categories
from xpnn.tables.medians import medians
from xpnn.tables.messages import listed, shown
from xpnn.tables.reading import Column, Table, as_table
from xpnn.tables.schema import Schema, Typed, is_matrix
from xpnn.tables.spelling import meaning, spelling

_MANY_CATEGORIES = 1000


def first_schema(x: Any, is_chunk: bool, names: tuple[str, ...] | None) -> tuple[Schema, Typed]:
    """The arguments are those of `TableEncoder.fit`."""
    if is_matrix(x):
        schema = _empty_schema(names, x.shape[1], np.arange(x.shape[1]), x.dtype)
        return grown_schema(schema, x)
    table = as_table(x)
    columns = inference.columns_to_judge(table, is_chunk)
    coded = {at for at, each in columns.items() if inference.holds_categories(each, is_chunk)}
    return schema_of(table, columns, coded, is_chunk)


def schema_of(
    table: Table,
    columns: dict[int, Column],
    coded: set[int],
    is_chunk: bool,
    dtype: np.dtype | None = None,
    takes_many: bool = False,
) -> tuple[Schema, Typed]:
    """`columns` are those that were read already. Those at the places `coded` hold categories.

    `takes_many` is that of `inference.holds_categories`.
    """
    numeric = np.setdiff1d(np.arange(table.shape[1]), list(coded))
    stored = {np.dtype(table.dtypes[place]) for place in numeric.tolist()}  # None gives float64
    dtype = np.result_type(bool, *stored) if dtype is None else dtype
    schema = _empty_schema(table.names, table.shape[1], numeric, dtype)
    notes = [note for at, each in columns.items() if at not in coded for note in _versions(each)]
    schema = _with_categories(
        schema, {at: columns[at] for at in sorted(coded)}, notes, is_chunk, takes_many
    )
    return _with_medians(schema, schema.read_table(table, columns))


def grown_schema(schema: Schema, x: Any) -> tuple[Schema, Typed]:
    """With what first appears in these rows. It is the same object if nothing does."""
    if is_matrix(x) and not schema.categories:
        return _with_medians(schema, schema.read(x))
    table = schema.table(x)
    columns = {
        place: schema.column(table, place)
        for place, dtype in enumerate(table.dtypes)
        if dtype is None or place in schema.categories
    }
    schema, notes = _with_codes(schema, columns)
    parts = {place: _categorical_part(schema, place, column) for place, column in columns.items()}
    coded = {place: part for place, part in parts.items() if part is not None}
    schema = _with_categories(schema, coded, notes, reserves=False)
    return _with_medians(schema, schema.read_table(table, columns))


def _empty_schema(
    names: tuple[str, ...] | None, width: int, numeric: np.ndarray, stored: np.dtype
) -> Schema:
    dtype = np.dtype(np.float32 if stored == np.float32 else np.float64)
    return Schema(names, width, dtype, numeric, np.full(len(numeric), np.nan), {})


def _versions(column: Column) -> list[str]:
    """About a column that is read as quantities."""
    if (pair := inference.versions_alike(column)) is None:
        return []
    return [
        f"Column {column.name!r} is read as numbers, so {pair[0]!r} = {pair[1]!r}. "
        f"If they are labels, {column.declaring}."
    ]


def _with_codes(schema: Schema, columns: dict[int, Column]) -> tuple[Schema, list[str]]:
    """Numbers turn into categories where a later chunk shows them to be codes, as in one fit."""
    changed, notes = {}, []
    for place, column in columns.items():
        is_coded = schema.reads_numbers(place) and inference.are_codes(column.values)
        if is_coded and inference.holds_categories(column, True):
            before = schema.categories.get(place, Categories())
            changed[place] = replace(before, replaces_numbers=True)
            notes.append(
                f"Column {column.name!r} held numbers, and now holds codes that are no "
                "quantities. From here on each value is a category, and is learnt anew. "
                f"To have that from the first rows, {column.declaring}."
            )
    return replace(schema, categories=schema.categories | changed) if changed else schema, notes


def _categorical_part(schema: Schema, place: int, column: Column) -> Column | None:
    """Of a later chunk's column."""
    if place not in schema.slots:
        return column
    if schema.reads_numbers(place):
        is_kept = schema.words_in(place, column)
    else:
        is_kept = [meaning(spelling(value)) is not None for value in column.values]
    if any(is_kept) and (place in schema.categories or inference.holds_categories(column, True)):
        return column.where(is_kept)
    return None


def _with_categories(
    schema: Schema,
    columns: dict[int, Column],
    notes: list[str],
    reserves: bool,
    takes_many: bool = False,
) -> Schema:
    """Gives one warning, which starts with `notes`. `reserves` is that of `Categories.grown`."""
    changed, merges = {}, []
    for place, column in columns.items():
        before = schema.categories.get(place, Categories())
        after, merged = before.grown(column, reserves)
        if merged:
            groups = [listed([shown(value) for value in group], " = ") for group in merged]
            merges.append(f"column {column.name!r}: {listed(groups)}")
        if after is not before:
            changed[place] = after
            if not takes_many:
                notes += _doubts(column, before, after, schema.reads_numbers(place))
    if merges:
        notes.append(
            f"Spellings of one value are taken as one category, in {'; '.join(merges)}. "
            f"To keep them apart, {next(iter(columns.values())).declaring}."
        )
    if notes:
        warn(" ".join(notes))
    return replace(schema, categories=schema.categories | changed) if changed else schema


def _doubts(column: Column, before: Categories, after: Categories, has_numbers: bool) -> list[str]:
    """About the categories that a chunk adds."""
    had, has = len(before.spellings), len(after.spellings)
    if has_numbers and not had:
        return [
            f"In column {column.name!r}, which held numbers, words such as {column.values[0]!r} "
            "become categories, and the numbers stay quantities. If they are codes too, start "
            f"again, and {column.declaring}."
        ]
    if after.is_declared:
        return []
    rows = len(column.indices)
    if had:
        inference.require_few_values(column, has - had, rows, is_chunk=True)
    if had < _MANY_CATEGORIES <= has and (had or has > rows / 2):
        return [f"By now column {column.name!r} has {has} values; drop it if it identifies rows."]
    suspicion = None if had else inference.suspicion_of(column)
    return [suspicion] if suspicion else []


def _with_medians(schema: Schema, typed: Typed) -> tuple[Schema, Typed]:
    """For the columns that have held no number before."""
    slots = schema.unfilled
    if len(slots) == len(schema.numeric) > 0:
        found = medians(typed.numbers, typed.gapped)
    elif len(slots):
        found = medians(typed.numbers[:, slots], np.flatnonzero(np.isin(slots, typed.gapped)))
    if not len(slots) or np.isnan(found).all():
        return schema, typed
    filled = schema.medians.copy()
    filled[slots] = found
    return replace(schema, medians=filled), typed
