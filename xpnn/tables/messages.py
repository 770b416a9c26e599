"""What the encoder tells the user about a column."""

from collections.abc import Sequence
from typing import Any

_MOST_LISTED = 5


def refusal(column: str, fault: str, cure: str = "drop it, or convert it") -> ValueError:
    return ValueError(f"column {column!r} {fault}; {cure}")


def declaring(is_in_frame: bool) -> str:
    """How to have each of a column's values taken as it is, for a category."""
    if is_in_frame:
        return "give the column a categorical dtype"
    return (
        "one-hot encode the column first, since an array has no categorical dtype "
        "and scikit-learn's ensembles turn a frame into an array"
    )


def held(column: str, values: Sequence[Any], rows: int) -> str:
    found = listed([shown(value) for value in values])
    return f"column {column!r} holds {found} in {rows} row{'s' * (rows > 1)}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def shown(value: Any) -> str:
    return "a gap" if value is None else repr(value)
