"""What the encoder tells the user about a column."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_LISTED = 5

# The ways to have each of a column's values taken as it is, for a category.
BY_DTYPE = "give the column a categorical dtype"
BY_KEYWORD = "name the column in categorical_features"
BY_HAND = (
    "one-hot encode the column first, since an array has no categorical dtype "
    "and scikit-learn's ensembles turn a frame into an array"
)


def refusal(column: str, fault: str, cure: str = "drop it, or convert it") -> ValueError:
    return ValueError(f"column {column!r} {fault}; {cure}")


def doubts(unseen: Sequence[str], guessed: Sequence[str], gaps: Mapping[str, int]) -> str:
    """On the values that training does not explain. `gaps` counts the new ones in each column."""
    notes = []
    if unseen:
        notes.append(f"Values that training never saw count as no category: {'; '.join(unseen)}.")
    if guessed:
        notes.append(
            "A gap counts as the category that training spelt like one: "
            f"{'; '.join(guessed)}. If that is a label, fit on a categorical dtype."
        )
    if found := listed([held(name, [None], rows) for name, rows in gaps.items() if rows], "; "):
        notes.append(f"Gaps that training never saw take the column's median: {found}.")
    return " ".join(notes)


def held(column: str, values: Sequence[Any], rows: int) -> str:
    found = listed([shown(value) for value in values])
    return f"column {column!r} holds {found} in {rows} row{'s' * (rows > 1)}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def shown(value: Any) -> str:
    return "a gap" if value is None else repr(value)
