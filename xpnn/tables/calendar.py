"""The numbers that stand for a date: its age, and its place in the year, month, week and day.

The formulas take `floor` and `sin` from `maths`, so they serve a float, an array and an ONNX graph.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xpnn.tables.messages import refusal
from xpnn.tables.times import CLOCK, DURATION, LOCAL, ZONED, Time

DAY = 86400
_YEAR = 365.2425
_STEPS_OF_A_SINE = 2**20
_MARCH_OF_YEAR_ZERO = -719468  # in days since 1970. From March on, a leap day ends its year.
_ERA = 146097  # the days of 400 years, after which the calendar repeats

PARTS = {
    "age": ("age",),
    "year": ("day of the year", "sine of the year", "cosine of the year"),
    "month": ("day of the month",),
    "week": ("weekday",),
    "day": ("hour", "sine of the day", "cosine of the day"),
}
# A cycle that training saw less than once would only repeat the age, and mislead on later dates.
_LEAST_DAYS = {"age": 0, "year": 360, "month": 59, "week": 7, "day": 1}


def month_and_day(days: Any, maths: Any) -> tuple[Any, Any]:
    """Both from 1, of whole days since 1970."""
    floor, days = maths.floor, days - _MARCH_OF_YEAR_ZERO
    days = days - floor(days / _ERA) * _ERA
    years = floor((days - floor(days / 1460) + floor(days / 36524) - floor(days / 146096)) / 365)
    days = days - (years * 365 + floor(years / 4) - floor(years / 100))
    month = floor((days * 5 + 2) / 153)
    return month + 3 - floor(month / 10) * 12, days - floor((month * 153 + 2) / 5) + 1


def days_since_1970(year: Any, month: Any, day: Any, maths: Any) -> Any:
    floor = maths.floor
    shift = floor((month - 3) / 12)
    year, month = year + shift, month - 3 - shift * 12
    days = year * 365 + floor(year / 4) - floor(year / 100) + floor(year / 400)
    return days + floor((month * 153 + 2) / 5) + day + (_MARCH_OF_YEAR_ZERO - 1)


def _circle(turns: Any, maths: Any) -> list[Any]:
    """Rounded, or sin(0) and sin(pi) would be two values, in an order that libraries dispute."""
    sines = maths.sin(turns * math.tau), maths.sin((turns + 0.25) * math.tau)
    return [maths.floor(sine * _STEPS_OF_A_SINE + 0.5) / _STEPS_OF_A_SINE for sine in sines]


@dataclass(frozen=True)
class Calendar:
    """How one column of times is read."""

    kind: str
    order: str | None
    """Of the day and the month, if training had text such as 31/01/2024."""
    offset: float
    """Times with a zone are all read on the clock that is this many seconds ahead of UTC."""
    cycles: tuple[str, ...]
    """Keys of `PARTS`, in its order."""

    def __post_init__(self) -> None:
        is_known = self.cycles == tuple(cycle for cycle in PARTS if cycle in self.cycles)
        if not (is_known and self.cycles and self.kind in (LOCAL, ZONED, CLOCK, DURATION)):
            raise ValueError(f"there is no calendar of {self.cycles} for {self.kind}")

    @classmethod
    def fit(cls, times: Time, order: str | None) -> "Calendar":
        if times.kind in (CLOCK, DURATION, None):
            return cls(times.kind or LOCAL, None, 0.0, ("day" if times.kind == CLOCK else "age",))
        seconds = times.seconds[~np.isnan(times.seconds)] + times.offset
        cycles = [cycle for cycle in PARTS if np.ptp(seconds) >= _LEAST_DAYS[cycle] * DAY]
        # Summer time moves a midnight by an hour.
        if "day" in cycles and np.isin(seconds % DAY, (0, 3600 * (times.kind == ZONED))).all():
            cycles.remove("day")
        return cls(times.kind, order, times.offset, tuple(cycles))

    @cached_property
    def names(self) -> list[str]:
        return [part for cycle in self.cycles for part in PARTS[cycle]]

    def require_kind(self, name: str, times: Time) -> None:
        if times.kind not in (None, self.kind):
            fault = f"held {self.kind} in fit, but now holds {times.kind}"
            raise refusal(name, fault, "give it in the same form")

    def parts(self, seconds: Any, maths: Any) -> list[Any]:
        """One for each of `names`."""
        exact = (seconds + self.offset) / DAY
        days, parts = maths.floor(exact), []
        if "age" in self.cycles:
            parts.append(exact)
        if "year" in self.cycles or "month" in self.cycles:
            month, day = month_and_day(days, maths)
        if "year" in self.cycles:  # in months of 31 days, so a holiday keeps its number
            parts += [month * 31 + day - 31, *_circle(days / _YEAR, maths)]
        if "month" in self.cycles:
            parts.append(day)
        if "week" in self.cycles:  # from Monday
            parts.append(days + 3 - maths.floor((days + 3) / 7) * 7)
        if "day" in self.cycles:
            hours = (seconds + self.offset - days * DAY) / 3600
            parts += [hours, *_circle(hours / 24, maths)]
        return parts
