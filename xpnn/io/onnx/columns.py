"""A table's encoding as ONNX nodes, from one input a column.

Which category a spelling means is not decided here. The encoder is asked, about every spelling
that is likely, and its answers become a table.
"""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from xpnn.io.onnx.graph import OPSET, TEXT_OPSET, Graph, Port
from xpnn.io.onnx.terms import DOUBLE, TEXT, WHOLE, Term, side_by_side
from xpnn.io.onnx.text import (
    GAP_SPELLINGS,
    in_usual_cases,
    looked_up,
    numbers_in,
    seconds_in,
    trimmed,
)
from xpnn.tables.calendar import Calendar
from xpnn.tables.categories import UNSEEN
from xpnn.tables.coding import Coder
from xpnn.tables.encoder import GAP, TableEncoder
from xpnn.tables.schema import NO_CATEGORY, Schema
from xpnn.tables.spelling import loose_meaning
from xpnn.tables.times import DURATION

_AMBIGUOUS, _NOT_LISTED = NO_CATEGORY - 1, NO_CATEGORY - 2


def _answers(schema: Schema, place: int, values: Iterable[Any]) -> dict[Any, int]:
    answers = {}
    for value in dict.fromkeys(values):
        try:
            answers[value] = schema.code(place, None if value != value else value)
        except ValueError:
            answers[value] = _AMBIGUOUS
    return answers


def _by_number(schema: Schema, place: int) -> dict[Any, int] | None:
    """The codes of a column that held numbers in training, if doubles tell them all apart."""
    categories = schema.categories[place]
    meanings = [loose_meaning(text) for text in categories.spellings if text is not None]
    if categories.is_text or place in schema.slots:
        return None
    if not all(isinstance(each, Decimal) and abs(each) < 2**53 for each in meanings):
        return None
    numbers = np.array(meanings, float)
    answers = _answers(schema, place, [*numbers.tolist(), math.nan])
    if _AMBIGUOUS in answers.values():
        return None
    return _answers(schema, place, numbers.astype(np.float32).tolist()) | answers


def _spellings(schema: Schema, place: int) -> list[str]:
    each = schema.categories[place]
    seen = [text for text in (*each.spellings, *each.joined, *each.padded, *each.spare) if text]
    texts = dict.fromkeys(text.strip() for text in seen)
    forms = [unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")]
    numbers = {found for found in map(loose_meaning, texts) if isinstance(found, Decimal)}
    for number in sorted(found for found in numbers if abs(found) < 2**53):
        forms += [str(float(number)), str(float(number)).removesuffix(".0")]
    return [*seen, *in_usual_cases([*texts, *forms, "true", "false"]), *GAP_SPELLINGS]


def _codes_of_text(schema: Schema, place: int, text: Term) -> Term:
    answers = _answers(schema, place, _spellings(schema, place))
    padded = {key: code for key, code in answers.items() if key != key.strip(" ")}
    bare = {key: code for key, code in answers.items() if code != UNSEEN and key not in padded}
    codes = looked_up(trimmed(text), bare, UNSEEN)
    if padded:
        exact = looked_up(text, padded, _NOT_LISTED)
        codes = (exact == _NOT_LISTED).where(codes, exact)
    if _AMBIGUOUS not in answers.values():
        return codes
    fault = f"column {schema.name(place)!r} holds what could be any of several categories"
    return codes.unless(codes == _AMBIGUOUS, fault)


class Encoded(NamedTuple):
    ports: list[Port]
    matrix: Term


class _Reading:
    """The inputs, as `Schema.read` has them: `numbers`, `codes`, and then the dates' `seconds`.

    `names` and `places` are of the schema's columns and then the dates. `matrix_width` is the
    table's, if its columns have no names.
    """

    def __init__(
        self,
        schema: Schema,
        dtype: np.dtype,
        calendars: Sequence[Calendar],
        names: Sequence[str],
        places: Sequence[int],
        matrix_width: int | None,
    ) -> None:
        tables = {place: _by_number(schema, place) for place in schema.categories}
        kinds = [schema.dtype] * schema.width
        for place, table in tables.items():
            kinds[place] = TEXT if table is None else DOUBLE
        kinds += [DOUBLE if calendar.kind == DURATION else TEXT for calendar in calendars]
        if matrix_width is not None and TEXT not in kinds:
            self.ports = [Port("input", np.result_type(*set(kinds)), ["batch", matrix_width])]
        elif "" in names:
            raise ValueError("an ONNX input needs a name, and one of the columns has none")
        else:
            ports = [Port(name, kind, ["batch"]) for name, kind in zip(names, kinds, strict=True)]
            self.ports = [ports[at] for at in np.argsort(places)]
        opset = TEXT_OPSET if tables or calendars else OPSET
        graph = Graph(dtype, [port.name for port in self.ports], opset)
        terms = {port.name: Term(graph, port.edge, port.dtype) for port in self.ports}
        whole = terms["input"] if len(self.ports[0].sizes) == 2 else None

        def column(place: int) -> Term:
            return terms[names[place]] if whole is None else whole.columns(places[place])

        self.codes = {
            place: _codes_of_text(schema, place, column(place))
            if table is None
            else looked_up(column(place), table, UNSEEN)
            for place, table in tables.items()
        }
        self.seconds = [
            column(at) if each.kind == DURATION else seconds_in(column(at), each.kind, names[at])
            for at, each in enumerate(calendars, schema.width)
        ]
        self.numbers: Term | None = None
        if not (numeric := schema.numeric.tolist()):
            return
        if whole is None:
            numbers = side_by_side([_numbers(schema, place, column(place)) for place in numeric])
        elif (chosen := [places[place] for place in numeric]) == list(range(matrix_width or 0)):
            numbers = whole.astype(schema.dtype)
        else:
            numbers = whole.columns(chosen).astype(schema.dtype)
        self.numbers = numbers.unless(
            np.isinf(numbers), "a column holds infinity; use NaN for a gap"
        )


def _numbers(schema: Schema, place: int, column: Term) -> Term:
    """A stream's column may have come to hold text."""
    if column.dtype != TEXT:
        return column
    numbers = numbers_in(column).astype(schema.dtype)
    return numbers if schema.reads_numbers(place) else numbers * math.nan


def coded(coder: Coder, dtype: np.dtype) -> Encoded:
    """`coder.transform`, at the start of a new graph for a network of this dtype."""
    width = coder.width if coder.names is None else None
    read = _Reading(coder.schema, dtype, coder.calendars, coder.used_names, coder.used, width)
    parts = [] if read.numbers is None else [read.numbers]
    for calendar, seconds in zip(coder.calendars, read.seconds, strict=True):
        parts += calendar.parts(seconds, np)
    if read.codes:
        parts.append(side_by_side(list(read.codes.values())).astype(DOUBLE))
    return Encoded(read.ports, side_by_side(parts))


def one_hot(encoder: TableEncoder, dtype: np.dtype) -> Encoded:
    """`encoder.transform`, likewise."""
    schema, places = encoder.schema, range(encoder.schema.width)
    width = schema.width if schema.names is None else None
    read = _Reading(schema, dtype, (), list(map(schema.name, places)), places, width)
    parts, sources = [], []
    if read.numbers is not None:
        is_nan: Any = np.isnan(read.numbers)
        parts.append(is_nan.where(np.nan_to_num(schema.medians), read.numbers).astype(dtype))
        sources.append(is_nan.astype(WHOLE))
    if not encoder.indicators:
        return Encoded(read.ports, parts[0])
    # Each indicator is whether one column of the sources has one value.
    of_codes = {place: at for at, place in enumerate(read.codes, len(schema.numeric))}
    sources += read.codes.values()
    of_gaps = dict(schema.slots)
    for at, place in enumerate(sorted(of_gaps.keys() & of_codes), len(of_gaps) + len(of_codes)):
        is_gap = read.codes[place] == NO_CATEGORY  # a word has no number either
        sources.append((is_gap & is_nan.columns(of_gaps[place])).astype(WHOLE))
        of_gaps[place] = at
    tests = [(of_gaps[at], 1) if n == GAP else (of_codes[at], n) for at, n in encoder.indicators]
    columns, values = np.array(tests).T
    parts.append((side_by_side(sources).columns(columns) == values).astype(dtype))
    return Encoded(read.ports, side_by_side(parts))
