"""What the encoder tells the user about a column."""

from collections.abc import Sequence
from typing import Any

_MOST_LISTED = 5


def refusal(column: str, fault: str, cure: str = "drop it, or convert it") -> ValueError:
    return ValueError(f"column {column!r} {fault}; {cure}")


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def shown(value: Any) -> str:
    return "a gap" if value is None else repr(value)
