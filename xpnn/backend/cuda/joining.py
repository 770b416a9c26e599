"""Joining one formula to the next, so that what passes between them stays in registers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from xpnn.backend.operations import Map
from xpnn_kernels.formulas import Formula, Values


@cache
def _composed(first: Formula, second: Formula, counts: tuple[int, int, int], place: int) -> Formula:
    """Takes the first's inputs, the second's other inputs, then the per-row values of each."""

    def joined(*values: Values) -> Values:
        own, others, per_row = counts[0], counts[0] + counts[1], sum(counts)
        inputs = list(values[own:others])
        inputs.insert(place, first(*values[:own], *values[others:per_row]))
        return second(*inputs, *values[per_row:])

    return joined


def _joined(first: Map, second: Map, is_read_later: bool) -> Map | None:
    link = first.outputs[0]
    written = {tensor.buffer for tensor in second.writes}
    if (
        is_read_later
        or len(first.outputs) > 1
        or not first.trace.is_elementwise
        or not link.buffer.is_temporary
        or not link.shape == first.shape == second.shape
        or link not in second.inputs
        or sum(tensor.buffer is link.buffer for tensor in second.reads) > 1
        or any(tensor.buffer in written for tensor in first.reads)
    ):
        return None
    place = second.inputs.index(link)
    others = second.inputs[:place] + second.inputs[place + 1 :]
    counts = len(first.inputs), len(others), len(first.per_row)
    formula = _composed(first.formula, second.formula, counts, place)
    return Map(formula, first.inputs + others, first.per_row + second.per_row, second.outputs)


def join_formulas(parts: Sequence[Any]) -> list[Any]:
    """Where an elementwise map is followed by the only reader of its result, make them one."""
    last_read = {tensor.buffer: index for index, part in enumerate(parts) for tensor in part.reads}
    result: list[Any] = []
    for index, part in enumerate(parts):
        if result and isinstance(first := result[-1], Map) and isinstance(part, Map):
            is_read_later = last_read.get(first.outputs[0].buffer, 0) > index
            if (both := _joined(first, part, is_read_later)) is not None:
                result[-1] = both
                continue
        result.append(part)
    return result
