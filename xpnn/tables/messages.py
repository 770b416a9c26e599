"""What the encoder tells the user about a column."""

import sys
import warnings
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


def warn(message: str) -> None:
    """Points at the user's line, however many calls of xpnn and scikit-learn lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("xpnn.", "sklearn.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
