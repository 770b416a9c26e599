"""The categories of one column, and which of them a value is."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from xpnn.tables.messages import refusal, shown
from xpnn.tables.reading import Column
from xpnn.tables.spelling import folded, loose_meaning, may_be_label, meaning, spelling, sure_labels

UNSEEN = -1


def _trimmed(text: str | None) -> str | None:
    return None if text is None else text.strip() or None


def _word(text: str | None) -> str:
    return folded(text or "")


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
    return text is None, loose_meaning(text) is None, _word(text), text


@dataclass(frozen=True)
class Categories:
    """A category's code is its place in `spellings`, where None is a gap."""

    spellings: tuple[str | None, ...] = ()
    is_declared: bool = False
    is_text: bool = False
    """Whether training held no numbers or booleans. Then a 1 may have been "1" or "01"."""
    spare: tuple[str, ...] = ()
    """Declared categories that have had no rows, and must not pass for one spelt like them."""
    joined: tuple[str | None, ...] = ()
    """Other spellings that training took for these categories, and warned of."""
    untrained: tuple[str | None, ...] = ()
    """Those of `spellings` that no row has trained. They have a code, but count as unseen."""
    replaces_numbers: bool = False
    """Whether a stream took the column for quantities, until later rows showed codes."""
    padded: tuple[str, ...] = ()
    """Training's spellings with space around them that ONNX cannot trim, such as a tab."""

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        codes: dict[str | None, int] = dict.fromkeys(self.spare, UNSEEN)
        return codes | {text: code for code, text in enumerate(self.spellings)}

    @cached_property
    def _untrained(self) -> frozenset[int]:
        return frozenset(self._codes[text] for text in self.untrained)

    @cached_property
    def _labels(self) -> set[str]:
        return self._labels_beside([])

    def _labels_beside(self, texts: list[str | None]) -> set[str]:
        """The spellings of a gap that are no gap in this column, once it holds these too."""
        labels = sure_labels([*self.spellings, *self.joined, *texts])
        return labels - {_trimmed(text) for text in self.joined}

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

    def _gap_candidates(self, text: str | None, labels: set[str]) -> list[str | None]:
        """For a spelling of a gap that no category has exactly."""
        gaps = self._like(None, loose_meaning)
        same: list[str | None] = [one for one in self._like(text, _word) if one is not None]
        if _trimmed(text) in labels:
            return same
        if None in gaps:  # beside a true gap, a category "NA" is a word
            return [*same, None] if meaning(text) is None else same or [None]
        return same or [
            one
            for one in gaps
            if _trimmed(one) not in labels and not (self.is_declared and may_be_label(one))
        ]

    def _candidates(self, value: Any, labels: set[str]) -> list[str | None]:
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
            if loose_meaning(text) is None:
                return self._gap_candidates(text, labels)
            if found := self._like(text, meaning):
                return found
        if found := self._like(text, loose_meaning):
            return found
        if (single := _single(text)) is None:
            return []
        return [one for one in self._like(text, _single) if single in map(_double, (one, text))]

    def code(self, name: str, value: Any) -> int:
        """Or UNSEEN. `name` is the column's."""
        if type(value) is not str or (code := self._codes.get(value)) is None:
            found = self._candidates(value, self._labels)
            if len(found) > 1:
                is_text = isinstance(value, str)
                cure = "spell it as in fit" if is_text else "read the column as text"
                fault = f"holds {shown(value)}, which could be any of the categories {found}"
                raise refusal(name, fault, cure)
            code = self._codes[found[0]] if found else UNSEEN
        return UNSEEN if code in self._untrained else code

    @cached_property
    def doubtful_gaps(self) -> list[int]:
        """The codes of the categories that may be a gap or a label, such as "None"."""
        return [code for code, text in enumerate(self.spellings) if may_be_label(text)]

    def is_guess(self, value: Any, code: int) -> bool:
        """Whether only its being a gap gave the value this code, one of `doubtful_gaps`."""
        text = spelling(value)
        return _word(text) != _word(self.spellings[code]) and text not in self.joined

    def grown(self, column: Column, reserves: bool) -> tuple["Categories", list[list[Any]]]:
        """With the column's new categories after these; and the values newly taken for one.

        `reserves` gives a code to declared categories that have no row, too.
        """
        is_declared = column.declared is not None and (self.is_declared or not self.spellings)
        merged: list[list[Any]] = []
        reserved: set[str | None] = set()
        if is_declared:
            texts = dict.fromkeys(map(spelling, column.values))
            if reserves:
                reserved = set(map(spelling, column.declared or ())) - {*texts, None}
            new = [text for text in (*texts, *reserved) if self._codes.get(text, UNSEEN) < 0]
        else:
            new, merged = self._new_meanings(column)
        grown = self._with(new, column, is_declared) if new else self
        if merged:
            others = dict.fromkeys(spelling(value) for values in merged for value in values)
            known = {*grown.spellings, *self.joined}
            joined = [text for text in others if text not in known]
            grown = replace(grown, joined=(*self.joined, *joined))
        texts_now = (value for value in column.values if isinstance(value, str))
        if padded := {one for one in texts_now if one.strip() != one.strip(" ")} - {*self.padded}:
            grown = replace(grown, padded=(*self.padded, *sorted(padded)))
        untrained = {*self.untrained, *reserved}
        if self.untrained:
            untrained -= {one for v in column.values for one in grown._candidates(v, grown._labels)}
        return grown.with_untrained(untrained), merged

    def with_untrained(self, texts: set[str | None]) -> "Categories":
        if texts == set(self.untrained):
            return self
        return replace(self, untrained=tuple(text for text in self.spellings if text in texts))

    def _with(self, new: list[str | None], column: Column, is_declared: bool) -> "Categories":
        spellings = (*self.spellings, *sorted(new, key=_order))
        is_text = all(isinstance(value, str | None) for value in column.values)
        spare = {*self.spare, *map(spelling, column.declared or ())} - {*spellings, None}
        meanings = set(map(loose_meaning, spellings)) if spare else set()
        return replace(
            self,
            spellings=spellings,
            is_declared=is_declared or self.is_declared,
            is_text=is_text and (self.is_text or not self.spellings),
            spare=tuple(sorted(str(text) for text in spare if loose_meaning(text) in meanings)),
        )

    def _new_meanings(self, column: Column) -> tuple[list[str | None], list[list[Any]]]:
        """Each under its commonest spelling."""
        values = [column.values[index] for index in column.commonest_first()]
        values = [value for value in values if self._codes.get(value, UNSEEN) == UNSEEN]
        if not values:
            return [], []
        labels, joined = self._labels_beside(list(map(spelling, values))), set(self.joined)
        fresh, respelt = defaultdict(list), defaultdict(list)
        for value in values:
            text = spelling(value)
            known = [one for one in self._candidates(value, labels) if self._codes[one] != UNSEEN]
            if not known:
                is_label = _trimmed(text) in labels
                fresh[_word(text) if is_label else loose_meaning(text)].append(value)
            elif len(known) == 1 and not self.is_declared and isinstance(value, str | None):
                is_reported = text in joined or _trimmed(text) == _trimmed(known[0])
                if not is_reported:
                    respelt[known[0]].append(value)
        merged = [[known, *group] for known, group in respelt.items()]
        merged += [group for group in fresh.values() if len(group) > 1]
        return [_name(group, is_gap=key is None) for key, group in fresh.items()], merged


def _name(values: list[Any], is_gap: bool) -> str | None:
    """Of the category of these values, of which the first is the commonest."""
    texts = [_trimmed(spelling(value)) for value in values]
    return None if is_gap and len(set(map(_word, texts))) > 1 else texts[0]
