"""The categories of one column, and which of them a value is."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from xpnn.tables.messages import refusal, shown
from xpnn.tables.reading import Column
from xpnn.tables.spelling import folded, loose_meaning, meaning, spelling

UNSEEN = -1


def _trimmed(text: str | None) -> str | None:
    return None if text is None else text.strip() or None


def _single(text: str | None) -> float | None:
    """A fraction, as float32 keeps it."""
    found = loose_meaning(text)
    if not isinstance(found, Decimal) or abs(found) > 2**24 or found == int(found):
        return None
    return float(np.float32(found))


def _double(text: str | None) -> float | None:
    found = loose_meaning(text)
    return float(found) if isinstance(found, Decimal) else None


def _order(text: str | None) -> tuple[Any, ...]:
    """Alphabetical, with gaps last, so that another spelling does not move a category."""
    return text is None, loose_meaning(text) is None, folded(text or ""), text


@dataclass(frozen=True)
class Categories:
    """A category's code is its place in `spellings`, where None is a gap."""

    spellings: tuple[str | None, ...] = ()
    is_declared: bool = False
    is_text: bool = False
    """Whether training held no numbers or booleans. Then a 1 may have been "1" or "01"."""
    spare: tuple[str, ...] = ()
    """Declared categories that have had no rows, and must not pass for one spelt like them."""

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        codes: dict[str | None, int] = dict.fromkeys(self.spare, UNSEEN)
        return codes | {text: code for code, text in enumerate(self.spellings)}

    @cached_property
    def _indexes(self) -> dict[Callable[..., Hashable], dict[Hashable, list[str | None]]]:
        return {}

    def _like(self, text: str | None, key: Callable[[str | None], Hashable]) -> list[str | None]:
        """The categories that have the same key as this text."""
        if key not in self._indexes:
            index = defaultdict(list)
            for known in self._codes:
                index[key(known)].append(known)
            self._indexes[key] = index
        return self._indexes[key].get(key(text), [])

    def _candidates(self, value: Any) -> list[str | None]:
        """The categories that it could be, by the strictest comparison that finds any."""
        text = spelling(value)
        is_retyped = value is not None and not isinstance(value, str)
        if (
            isinstance(value, float)
            and abs(value) >= 2**53
            and (found := self._like(text, _double))
        ):
            return found  # its last digits are lost
        if not (is_retyped and self.is_text):
            if text in self._codes:
                return [text]
            if text is not None and text.strip() in self._codes and not self.is_declared:
                return [text.strip()]
            if found := self._like(text, meaning):
                if None in found and text is not None:  # beside a true gap, "NA" is a word
                    return [one for one in found if one is None or folded(one) == folded(text)]
                return found
        if found := self._like(text, loose_meaning):
            return [None] if None in found else found
        if (single := _single(text)) is None:
            return []
        return [one for one in self._like(text, _single) if single in map(_double, (one, text))]

    def code(self, name: str, value: Any) -> int:
        """Or UNSEEN. `name` is the column's."""
        if type(value) is str and (code := self._codes.get(value)) is not None:
            return code
        found = self._candidates(value)
        if len(found) > 1:
            cure = "spell it as in fit" if isinstance(value, str) else "read the column as text"
            fault = f"holds {shown(value)}, which could be any of the categories {found}"
            raise refusal(name, fault, cure)
        return self._codes[found[0]] if found else UNSEEN

    def grown(self, column: Column) -> tuple["Categories", list[list[Any]]]:
        """With the column's new categories after these; and the values that it takes for one."""
        is_declared = column.declared is not None and (self.is_declared or not self.spellings)
        merged: list[list[Any]] = []
        if is_declared:
            texts = dict.fromkeys(map(spelling, column.values))
            new = [text for text in texts if self._codes.get(text, UNSEEN) < 0]
        else:
            new, merged = self._new_meanings(column)
        if not new:
            return self, merged
        spellings = (*self.spellings, *sorted(new, key=_order))
        is_text = all(isinstance(value, str | None) for value in column.values)
        spare = {*self.spare, *map(spelling, column.declared or ())} - {*spellings, None}
        meanings = set(map(loose_meaning, spellings)) if spare else set()
        return Categories(
            spellings,
            is_declared or self.is_declared,
            is_text and (self.is_text or not self.spellings),
            tuple(sorted(str(text) for text in spare if loose_meaning(text) in meanings)),
        ), merged

    def _new_meanings(self, column: Column) -> tuple[list[str | None], list[list[Any]]]:
        """Each under its commonest spelling."""
        groups = defaultdict(list)
        for index in column.commonest_first():
            groups[meaning(spelling(column.values[index]))].append(column.values[index])
        new, merged = [], []
        for values in groups.values():
            first, texts = values[0], [_trimmed(spelling(value)) for value in values]
            is_retyped = first is not None and not isinstance(first, str)
            known = self._candidates(first) if is_retyped else self._like(texts[0], meaning)
            known = [text for text in known if self._codes[text] != UNSEEN]
            if not known:
                new.append(None if None in texts else texts[0])
            elif self.is_declared or len(known) > 1:
                continue
            elif _trimmed(known[0]) not in texts and not is_retyped:
                values = [*known, *values]
            if len(values) > 1:
                merged.append(values)
        return new, merged
