"""What one value means, however a person or a file reader wrote it."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

Meaning: TypeAlias = str | Decimal | None
"""Folded text, an exact number, or None for a gap."""

_GAPS = frozenset(("", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "\\n")) | frozenset(
    ("#na", "#n/a", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan")
)
# Among labels these are as often real: no garage, a negative test.
_DOUBTFUL_GAPS = frozenset(("none", "-", "--", ".", "nat"))
GAP_WORDS = _GAPS | _DOUBTFUL_GAPS
# Sodium and two names. No program writes a gap in this letter case.
_PROPER_NOUNS = frozenset(("Na", "Nan", "Nat"))
_BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}
# With a leading zero, a plus or an exponent it may be a code: "01", "+44", "1E3".
_PLAIN_NUMBER = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?")


def is_null(value: Any) -> bool:
    """None, or a value that does not equal itself: NaN, NaT and pandas' NA."""
    is_same = value == value
    return value is None or not (is_same is True or is_same is np.True_)


def spelling(value: Any) -> str | None:
    """The value as text, whichever type a file reader chose for it. None stays None."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return None if value is None else str(value)


def folded(text: str) -> str:
    """In one letter case and Unicode form, with no space around it."""
    if text.isascii():
        return text.strip().lower()
    result = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    result = result.strip().replace("\N{MINUS SIGN}", "-")
    # In Turkish the capital of i has a dot, and the small form of I has none.
    result = result.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    result = result.replace("i\N{COMBINING DOT ABOVE}", "i")
    if _NUMBER.fullmatch(result) and any(unicodedata.category(sign) == "No" for sign in text):
        return text.strip()  # "10²" is not 102
    return result


def meaning(text: str | None) -> Meaning:
    """Spellings with one meaning are surely the same value."""
    if text is None or (text := folded(text)) in _GAPS:
        return None
    return Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else _BOOLEANS.get(text, text)


def loose_meaning(text: str | None) -> Meaning:
    """What a file reader may make of it: it drops leading zeros, and takes "None" for a gap."""
    strict = meaning(text)
    if not isinstance(strict, str):
        return strict
    if strict in _DOUBTFUL_GAPS:
        return None
    return Decimal(strict) if _NUMBER.fullmatch(strict) else strict


def may_be_label(text: str | None) -> bool:
    """Of a spelling of a gap. "NA" is also Namibia."""
    return text is not None and (folded(text) in _DOUBTFUL_GAPS or folded(text) == "na")


def sure_labels(texts: Iterable[str | None]) -> set[str]:
    """The spellings of a gap that are labels in a column of these texts."""
    found = {text.strip() for text in texts if text is not None}
    nouns = found & _PROPER_NOUNS
    if nouns:
        others = set(map(folded, found - nouns))
        nouns = {noun for noun in nouns if folded(noun) not in others}
    return nouns | ({"-", "--"} if "+" in found else set())


def number(value: Any) -> float | None:
    """NaN for a gap, and None for a word."""
    if value is None:
        return math.nan
    if isinstance(value, str):
        if "_" in value:  # Python would read "1_2" as 12
            return None
        if (value := folded(value)) in _GAPS or value in _DOUBTFUL_GAPS:
            return math.nan
        value = _BOOLEANS.get(value, value)
    try:
        return None if isinstance(value, np.complexfloating) else float(value)
    except (TypeError, ValueError):
        return None
    except OverflowError:
        return math.inf


def is_boolean_word(value: Any) -> bool:
    return isinstance(value, str) and folded(value) in _BOOLEANS
