"""Matching a table's columns, by name, to those that a network was trained on."""

from dataclasses import dataclass
from typing import Any

from xpnn.backend.arrays import as_real_array
from xpnn.backend.dataframes import is_frame, labels_of


def _names(table: Any) -> list[str] | None:
    return labels_of(table) if is_frame(table) else None


def _are_numbered(names: list[str]) -> bool:
    """As pandas labels columns that were given no names."""
    return names == list(map(str, range(len(names))))


@dataclass
class Columns:
    """The names of the inputs and of the targets, where a table has given them."""

    x: list[str] | None = None
    y: list[str] | None = None

    def learning(self, x: Any, y: Any) -> tuple[Any, Any]:
        """As `matched`, but takes the names from the first table that it sees."""
        self.x = self.x or _names(x)
        if self.y is None and len(names := _names(y) or []) > 1:
            self.y = names
        return self.matched(x, y)

    def matched(self, x: Any, y: Any) -> tuple[Any, Any]:
        """x and y with their columns in the known order. Plain arrays go by position."""
        return _in_order(x, "x", self.x), _in_order(y, "y", self.y)


def _in_order(table: Any, role: str, known: list[str] | None) -> Any:
    if known is None or (names := _names(table)) is None or names == known:
        return table
    places = {name: place for place, name in enumerate(names)}
    if len(places) == len(names) and sorted(names) == sorted(known):
        return as_real_array(table, role)[:, [places[name] for name in known]]
    if _are_numbered(names) or _are_numbered(known):
        return table
    missing = [name for name in known if name not in places]
    strange = [name for name in names if name not in set(known)]
    faults = [f"lacks {missing}"] * bool(missing) + [f"also has {strange}"] * bool(strange)
    raise ValueError(
        f"{role} must have the columns that the network was trained on, but it "
        f"{' and '.join(faults) or 'repeats a name, and has them in another order'}. "
        f"To go by position pass an array, or to forget the names set net.columns.{role} = None"
    )
