"""Updating only those rows of a table that a step has used, as `Embedding(sparse=True)` asks.

The optimizer's formulas are the usual ones. They are given the used rows in place of the table;
or the whole table with a count of each row's uses, where that costs less or there is no list.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from xpnn.backend.operations import Copy, Lookup, Map, Operation, ScatterAdd
from xpnn.backend.recorder import Recorder
from xpnn.backend.table_rows import Distinct, Journal, SaveRows, StoreRows
from xpnn.backend.tensor import Tensor
from xpnn.layers.embedding import Embedding
from xpnn.layers.tree import reachable
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic, updates

_COST_OF_A_LISTED_ROW = 4  # in rows of a pass over the whole table


def sparse_tables(layers: Iterable[Any]) -> list[Parameter]:
    sparse = (la for la in reachable(layers) if isinstance(la, Embedding) and la.sparse)
    return list(dict.fromkeys(layer._parameters["weights"] for layer in sparse))


class Journals(dict[Parameter, Journal]):
    """For each sparse table on the CPU, one for its weights and its optimizer's arrays."""

    def __init__(self) -> None:
        self.is_open = np.zeros(1, np.int64)

    def of(self, parameter: Parameter, arrays: Sequence[np.ndarray]) -> Journal:
        known = self.get(parameter)
        if known is None or [*map(id, known.tables)] != [*map(id, arrays)]:
            self[parameter] = Journal(arrays, self.is_open)
        return self[parameter]


def _is_sum(op: Operation | None) -> bool:
    return (
        isinstance(op, Map)
        and not op.per_row
        and len({value.shape for value in op.reads + op.writes}) == len(op.outputs) == 1
        and all(node.op in ("input", "add") for node in op.trace.nodes)
        # A tree with a leaf for each input, so that none counts twice.
        and sum(node.op == "add" for node in op.trace.nodes) == len(op.inputs) - 1
    )


def _terms(gradient: Tensor, writers: dict[Tensor, Operation]) -> list[ScatterAdd | Tensor]:
    """What it is the sum of: the gradients of look-ups, and those of any other use."""
    terms: list[ScatterAdd | Tensor] = []
    waiting = [gradient]
    while waiting:
        writer = writers.get(value := waiting.pop())
        if writer is not None and _is_sum(writer):
            waiting += reversed(writer.reads)
        else:
            terms.append(writer if isinstance(writer, ScatterAdd) else value)
    return terms


def _stacked(ops: Recorder, parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    out, start = ops.empty((sum(part.shape[0] for part in parts), parts[0].shape[1])), 0
    for part in parts:
        ops.emit(Copy(part, out[start : (start := start + part.shape[0])]))
    return out


def _uses(ops: Recorder, term: ScatterAdd | Tensor) -> Tensor:
    if isinstance(term, Tensor):
        return ops.map(updates.is_any_nonzero, term)
    out = ops.empty((term.out.shape[0], 1))
    ops.emit(ScatterAdd(ops.constant(np.ones(term.tokens.shape)), term.tokens, out))
    return out


def find_used_rows(
    ops: Recorder, tables: Sequence[Parameter], may_list: bool
) -> dict[Parameter, Tensor]:
    """Returns the numbers of the rows that some gradients have been narrowed to.

    The other tables are given `gradient_counts` with a count a row.
    """
    writers = {out: op for op in ops.operations for out in op.writes} if tables else {}
    listed = {}
    for table in (table for table in tables if table in ops.gradients):
        terms, (count, width) = _terms(ops.gradients[table], writers), table.shape
        lookups = [term for term in terms if isinstance(term, ScatterAdd)]
        length = sum(lookup.rows.shape[0] for lookup in lookups)
        if may_list and len(lookups) == len(terms) and _COST_OF_A_LISTED_ROW * length < count:
            tokens = _stacked(ops, [lookup.tokens for lookup in lookups])
            errors = _stacked(ops, [lookup.rows for lookup in lookups])
            places, listed[table] = ops.empty(tokens.shape), ops.empty(tokens.shape)
            ops.gradients[table] = sums = ops.empty((length, width))
            ops.emit(Distinct(tokens, count, places, listed[table]))
            ops.emit(ScatterAdd(errors, places, sums))
        else:
            uses, *others = (_uses(ops, term) for term in terms)
            for more in others:
                uses = ops.map(arithmetic.add, uses, more)
            ops.gradient_counts[table] = uses
    return listed


class UsedRows:
    """The part of a sparse table and of its optimizer's arrays that one step updates."""

    def __init__(
        self, ops: Recorder, tables: list[Tensor], numbers: Tensor | None, journal: Journal | None
    ) -> None:
        self._ops, self._tables, self._numbers, self._journal = ops, tables, numbers, journal
        self.kept = tables
        """What the optimizer's formula should read and write."""
        if numbers is not None:
            self.kept = [ops.empty((numbers.shape[0], table.shape[1])) for table in tables]
            for table, rows in zip(tables, self.kept, strict=True):
                ops.emit(Lookup(table, numbers, rows))
        if journal is not None:
            numbers = numbers or ops.constant(np.arange(tables[0].shape[0])[:, None])
            ops.emit(SaveRows(numbers, tuple(tables), journal, ops.view(journal.saved)))

    def store(self) -> None:
        if self._numbers is not None:
            for table, rows in zip(self._tables, self.kept, strict=True):
                self._ops.emit(StoreRows(rows, self._numbers, table, self._journal))
