"""Sorting a table's columns into those to read by a schema, dates, and those to leave out."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from xpnn.tables import inference
from xpnn.tables.calendar import Calendar
from xpnn.tables.messages import BY_KEYWORD, listed
from xpnn.tables.reading import Column, Table
from xpnn.tables.times import are_rarer_times, day_order, stored_times, times_of


class ColumnKinds(NamedTuple):
    """All are by the column's place in the table."""

    columns: dict[int, Column]
    """Those that had to be read to tell what they are."""
    coded: set[int]
    calendars: dict[int, Calendar]
    seconds: dict[int, np.ndarray]
    left_out: dict[int, str]
    """What is wrong with each."""


def declared_places(given: Any, names: Sequence[str], has_names: bool) -> set[int]:
    """From `categorical_features`: names, places or a mask."""
    if given is None or (isinstance(given, str) and given == "from_dtype" and given not in names):
        return set()
    items = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(names):
            raise ValueError(
                f"categorical_features has {len(items)} flags, but X has {len(names)} columns"
            )
        return set(np.flatnonzero(items).tolist())
    places: dict[Any, int] = {name: place for place, name in enumerate(names) if has_names}
    places |= {place: place % len(names) for place in range(-len(names), len(names))}
    if unknown := [v for v in items if not isinstance(v, str | Integral) or v not in places]:
        known = f"the columns {listed(list(map(repr, names)))}" if has_names else "no names"
        raise ValueError(
            f"categorical_features has {listed(list(map(repr, unknown)))}, but X has {known}; "
            f"give names, places below {len(names)}, or a flag for each column"
        )
    return {places[item] for item in items}


def column_kinds(table: Table, names: Sequence[str], declared: set[int]) -> ColumnKinds:
    found = ColumnKinds({}, set(), {}, {}, {})
    doubtful = set(inference.doubtful_places(table))
    for place, name in enumerate(names):
        if place in declared:
            column = table.column(place, name)
            found.columns[place] = column._replace(declared=column.declared or [])
            found.coded.add(place)
            continue
        try:
            if inference.is_row_number(table, place, name):
                found.left_out[place] = "looks like an identifier"
            elif place in doubtful:
                _judge(found, table, place, name)
        except inference.UnlearnableError as error:
            found.left_out[place] = error.fault
    return found


def _judge(found: ColumnKinds, table: Table, place: int, name: str) -> None:
    times, order = stored_times(table, place), None
    if times is None:
        column = table.column(place, name)._replace(declaring=BY_KEYWORD)
        is_timed = inference.holds_dates(column) or are_rarer_times(column.values)
        if column.declared is not None or not is_timed:
            if inference.holds_categories(column, is_chunk=False, takes_many=True):
                found.coded.add(place)
            found.columns[place] = column
            return
        times = times_of(column, order := day_order(name, column.values))
    if times.kind is None:
        found.left_out[place] = "holds only gaps"
    else:
        found.calendars[place], found.seconds[place] = Calendar.fit(times, order), times.seconds
