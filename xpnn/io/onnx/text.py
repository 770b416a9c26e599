"""Looking text up, and reading dates from it, in ONNX's few operations on strings."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import numpy_helper

from xpnn.io.onnx.graph import ML_DOMAIN, TEXT_OPSET
from xpnn.io.onnx.terms import DOUBLE, TEXT, TRUTH, WHOLE, Term
from xpnn.tables.calendar import DAY, days_since_1970, month_and_day
from xpnn.tables.spelling import GAP_WORDS
from xpnn.tables.times import CLOCK, LOCAL, ZONED

_MONTH = r"\d{4}-(0[1-9]|1[0-2])"
_MINUTES = r":[0-5]\d(:[0-5]\d(\.\d+)?)?"
_TIME = r"[ T]([01]\d|2[0-3])" + _MINUTES
# The pattern of each kind of time, and an example, which also stands in for a gap.
_FORMS = {
    LOCAL: (rf"{_MONTH}(-\d\d({_TIME})?)?", "2024-01-31 09:30:00"),
    ZONED: (rf"{_MONTH}-\d\d{_TIME}(Z|[-+]\d\d(:\d\d)?)", "2024-01-31 09:30:00+01:00"),
    CLOCK: (r"\d\d?" + _MINUTES, "09:30:00"),
}
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?"


def in_usual_cases(texts: Iterable[str]) -> list[str]:
    """ONNX's own change of case depends on the locales that a machine has."""
    cases = str, str.lower, str.upper, str.title, str.capitalize
    return list(dict.fromkeys(case(text) for text in texts for case in cases))


GAP_SPELLINGS = [*in_usual_cases(sorted(GAP_WORDS)), "NaN", "NaT", "\\N"]


def looked_up(values: Term, table: Mapping[Any, int], default: int) -> Term:
    """Of text or doubles, among which NaN may be a key."""
    assert values.graph.opset >= TEXT_OPSET
    table = table or {"" if values.dtype == TEXT else math.nan: default}
    arrays = {
        "keys_tensor": np.array(list(table), values.dtype),
        "values_tensor": np.array(list(table.values()), WHOLE),
        "default_tensor": np.array([default], WHOLE),
    }
    tensors = {name: numpy_helper.from_array(array) for name, array in arrays.items()}
    return values.node("LabelEncoder", dtype=WHOLE, domain=ML_DOMAIN, **tensors)


def _split(text: Term, **options: Any) -> Term:
    pieces, _ = text.graph.several("StringSplit", [text.edge], [2, 1], **options)
    return Term(text.graph, pieces, TEXT)


def trimmed(text: Term) -> Term:
    """Without spaces around it. A further word is split too, lest there be no pieces at all."""
    pieces = _split(text.node("Concat", ["a"], axis=0), maxsplit=0).columns(0)
    return pieces.node("Slice", *(text.constant([end], WHOLE) for end in (0, -1)))


def _halves(text: Term, mark: str) -> tuple[Term, Term]:
    """The second is empty where there is no such mark."""
    pieces = _split(text.node("StringConcat", mark + mark), delimiter=mark)
    return pieces.columns(0), pieces.columns(1)


def _matches(text: Term, pattern: str) -> Term:
    return text.node("RegexFullMatch", dtype=TRUTH, pattern=pattern)


def numbers_in(text: Term) -> Term:
    """NaN for any other text."""
    is_number = _matches(text := trimmed(text), _NUMBER)
    return is_number.where(is_number.where(text, "0").astype(DOUBLE), math.nan)


def _clock(text: Term) -> Term:
    """The seconds in hours, minutes and seconds, of which any last ones may be left out."""
    whole = text.constant("0").node("StringConcat", text).node("StringConcat", ":0:0")
    fields = _split(whole, delimiter=":").columns([0, 1, 2]).astype(DOUBLE)
    return fields.columns(0) * 3600 + fields.columns(1) * 60 + fields.columns(2)


def seconds_in(text: Term, kind: str, name: str) -> Term:
    """As `tables.times` has them, from ISO 8601. A run fails on any other text but a gap."""
    pattern, example = _FORMS[kind]
    is_valid = _matches(text := trimmed(text), pattern)
    is_faulty = ~is_valid & (looked_up(text, dict.fromkeys(GAP_SPELLINGS, 1), 0) == 0)
    text = is_valid.where(text, example)
    if kind == CLOCK:
        seconds = _clock(text)
    else:
        text, after_t = _halves(text, "T")
        text, after_space = _halves(text, " ")
        fields = (
            _split(text.node("StringConcat", "-1"), delimiter="-").columns([0, 1, 2]).astype(DOUBLE)
        )
        year, month, day = map(fields.columns, range(3))
        days = days_since_1970(year, month, day, np)
        is_faulty = is_faulty | ~(month_and_day(days, np)[1] == day)
        seconds, time = days * DAY, after_t.node("StringConcat", after_space)
        if kind == ZONED:
            time, ahead = _halves(_halves(time, "Z")[0], "+")
            time, behind = _halves(time, "-")
            seconds = seconds - _clock(ahead) + _clock(behind)
        seconds = seconds + _clock(time)
    fault = f"column {name!r} must be written as {example}, or be empty"
    return is_valid.where(seconds, math.nan).unless(is_faulty, fault)
