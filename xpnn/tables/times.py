"""Dates, times of day and durations as seconds, from any type or spelling."""

import datetime as dt
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpnn.tables.messages import refusal
from xpnn.tables.reading import Column, Table
from xpnn.tables.spelling import is_null, loose_meaning

LOCAL, ZONED = "dates with no time zone", "dates with a time zone"
CLOCK, DURATION = "times of day", "durations"
DAY_FIRST, MONTH_FIRST = "day first", "month first"

_EPOCH = dt.datetime(1970, 1, 1)
_MONTHS = {
    spelt: number
    for number, name in enumerate(
        re.findall(
            r"\w+",
            "january february march april may june july august september october november december",
        ),
        1,
    )
    for spelt in (name, name[:3], name[:4])
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?")
_DATE = re.compile(r"(\w+)[-/. ](\w+)(?:[-/. ]|, )(\d+)(?:,?[ T](\d\d?:.*))?", re.ASCII)
_CLOCK = re.compile(
    r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AP]M)? ?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)
_MONTH = re.compile(r"(19|20)\d\d-(0[1-9]|1[0-2])")
_DAYS = re.compile(r"(-?\d+) days?,? \+?(\d\d?:.*)")
_WEEKDAY = re.compile(r"(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*, ")
_MINUTE = re.compile(r"([01]?\d|2[0-3]):[0-5]\d( ?[AP]M)?")
_LEAST_TO_TELL = 10  # distinct values; "2010-11" may be a season, and "2:10" a score
_CURE = "convert the column with pandas.to_datetime, or name it in categorical_features"


class Time(NamedTuple):
    """One value, or a column of them. A gap has NaN seconds."""

    kind: str | None
    """None if there are only gaps."""
    seconds: Any
    """For a date, since 1970 began: in UTC, if it has a zone."""
    offset: float = 0.0
    """The seconds by which its clock is ahead of UTC; of a column, the most."""


_GAP = Time(None, math.nan)


def _of_datetime(value: dt.datetime) -> Time:
    if (offset := value.utcoffset()) is None:
        return Time(LOCAL, (value - _EPOCH).total_seconds())
    return Time(ZONED, value.timestamp(), offset.total_seconds())


def _of_clock(text: str) -> tuple[float, dt.tzinfo | None]:
    if (found := _CLOCK.fullmatch(text)) is None:
        raise ValueError
    hours, minutes, seconds, half, zone = found.groups()
    hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
    offset = zone and dt.time.fromisoformat("00:00" + ("Z" if zone.isalpha() else zone)).tzinfo
    return 3600 * hour + 60 * int(minutes) + float(seconds or 0), offset or None


def _day(first: str, second: str, third: str, order: str | None) -> dt.datetime:
    """A year of two digits could be anywhere, in any century."""
    if len(first) == 4 and first.isdigit():
        return dt.datetime(int(first), _MONTHS.get(second.lower()) or int(second), int(third))
    if not (first.isdigit() and second.isdigit()):
        order = DAY_FIRST if first.isdigit() else MONTH_FIRST
    if len(third) != 4 or order is None:
        raise ValueError
    day, month = (first, second) if order == DAY_FIRST else (second, first)
    return dt.datetime(int(third), _MONTHS.get(month.lower()) or int(month), int(day))


def _of_text(text: str, order: str | None) -> Time:
    if _ISO.fullmatch(text):
        try:
            return _of_datetime(dt.datetime.fromisoformat(text))
        except ValueError:  # it may end in PM or UTC
            pass
    if _MONTH.fullmatch(text):
        return _of_text(f"{text}-01", order)
    if found := _DAYS.fullmatch(text):
        return Time(DURATION, 86400 * int(found[1]) + _of_clock(found[2])[0])
    if found := _WEEKDAY.match(text):
        return _of_text(text[found.end() :], order)
    if found := _DATE.fullmatch(text):
        seconds, zone = _of_clock(found[4] or "0:00")
        day = _day(found[1], found[2], found[3], order).replace(tzinfo=zone)
        return _of_datetime(day + dt.timedelta(seconds=seconds))
    if loose_meaning(text) is None:
        return _GAP
    seconds, zone = _of_clock(text)
    if zone is not None:
        raise ValueError
    return Time(CLOCK, seconds)


def _seconds(values: Any) -> Any:
    """Of NumPy's dates or durations. Microseconds fit a float exactly, so midnight stays whole."""
    whole = values.astype(f"{values.dtype.kind}8[us]")
    return np.where(np.isnat(whole), np.nan, whole.astype(np.int64) / 1e6)


def time_of(value: Any, order: str | None) -> Time:
    """Raises ValueError if it is no date, time, duration or gap."""
    if isinstance(value, str):
        return _of_text(value.strip(), order)
    if not isinstance(value, np.ndarray) and is_null(value):
        return _GAP
    if isinstance(value, dt.datetime):
        return _of_datetime(value)
    if isinstance(value, dt.date):
        return Time(LOCAL, 86400.0 * (value - _EPOCH.date()).days)
    if isinstance(value, dt.time):
        seconds = 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
        return Time(CLOCK, seconds)
    if isinstance(value, dt.timedelta):
        return Time(DURATION, value.total_seconds())
    if isinstance(value, np.datetime64 | np.timedelta64):
        return Time(LOCAL if value.dtype.kind == "M" else DURATION, float(_seconds(value)))
    if type(value).__name__ == "Period":
        return _of_datetime(value.start_time)
    raise ValueError


def are_rarer_times(values: Sequence[Any]) -> bool:
    """Whether all are in one of the forms that a few alone would not prove to be times."""
    texts = [v for v in values[:1000] if isinstance(v, str) and loose_meaning(v) is not None]
    tests = _MONTH.fullmatch, _DAYS.fullmatch, _MINUTE.fullmatch, _is_after_weekday
    return len(texts) >= _LEAST_TO_TELL and any(all(map(test, texts)) for test in tests)


def _is_after_weekday(text: str) -> bool:
    return bool((found := _WEEKDAY.match(text)) and _DATE.fullmatch(text, found.end()))


def day_order(name: str, values: Sequence[Any]) -> str | None:
    """For text such as 01/02/2024. Only a day past the 12th can tell."""
    matches = (_DATE.fullmatch(v.strip()) for v in values if isinstance(v, str) and v[4:5] != "-")
    found = [m for m in matches if m and len(m[1]) <= 2 and (m[1] + m[2]).isdigit()]
    is_day = [any(int(match[part]) > 12 for match in found) for part in (1, 2)]
    if found and (is_day[0] == is_day[1] or any(len(match[3]) != 4 for match in found)):
        fault = (
            f"holds dates such as {found[0][0]!r}, whose day, month and year cannot be told apart"
        )
        raise refusal(name, fault, "convert it with pandas.to_datetime(..., format=...)")
    return (DAY_FIRST if is_day[0] else MONTH_FIRST) if found else None


def times_of(column: Column, order: str | None) -> Time:
    times = []
    for value in column.values:
        try:
            times.append(time_of(value, order))
        except (ValueError, OverflowError):
            fault = f"holds dates or times, and {value!r} is not surely one of them"
            raise refusal(column.name, fault, f"mend such values, or {_CURE}") from None
    kinds, seconds, offsets = zip(*times, strict=True)
    if len(found := sorted(set(kinds) - {None})) > 1:
        raise refusal(column.name, f"mixes {found[0]} and {found[1]}", _CURE)
    most = max((offset for kind, offset in zip(kinds, offsets, strict=True) if kind), default=0.0)
    return Time(found[0] if found else None, np.array(seconds)[column.indices], most)


def stored_times(table: Table, place: int) -> Time | None:
    """Of a column whose dtype holds dates or durations."""
    if (stored := table.times(place)) is None:
        return None
    values, local = stored
    seconds = _seconds(values)
    if np.isnan(seconds).all():
        return Time(None, seconds)
    if local is None:
        return Time(LOCAL if values.dtype.kind == "M" else DURATION, seconds)
    return Time(ZONED, seconds, float(np.nanmax(_seconds(local) - seconds).round()))
