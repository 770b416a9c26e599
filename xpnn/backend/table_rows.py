"""Operations on only those rows of a table that a batch uses, whatever the size of the table.

Rows are numbered by a column of floats, as tokens are. A negative number stands for no row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xpnn.backend.arrays import Array, beside, to_host
from xpnn.backend.operations import Operation, Resolve, row_numbers
from xpnn.backend.views import Value
from xpnn_kernels.cpu.program import aligned, aligned_zeros
from xpnn_kernels.cpu.records import JOURNAL


class Journal:
    """What some tables on the host held in each row that has changed since it was cleared.

    Its memory is as large as theirs, but only the part that has been written to takes up any.
    """

    def __init__(self, tables: Sequence[np.ndarray], is_open: np.ndarray) -> None:
        """Nothing is saved while the one int64 in `is_open` is zero."""
        self.tables, self.is_open, count = list(tables), is_open, len(tables[0])
        self.copies = [aligned(np.empty, table.shape, table.dtype) for table in tables]
        self.saved, self.is_saved = np.empty(count, np.int64), np.zeros(count, bool)
        self.header = aligned_zeros(1, JOURNAL)

    @property
    def rows(self) -> np.ndarray:
        return self.saved[: self.header["length"][0]]

    def save(self, numbers: np.ndarray) -> None:
        new, start = numbers[~self.is_saved[numbers]], len(self.rows)
        for table, copy in zip(self.tables, self.copies, strict=True):
            copy[start : start + len(new)] = table[new]
        self.saved[start : start + len(new)] = new
        self.header["length"] += len(new)
        self.is_saved[new] = True

    def undo(self) -> None:
        rows = self.rows
        for table, copy in zip(self.tables, self.copies, strict=True):
            table[rows] = copy[: len(rows)]

    def clear(self) -> None:
        self.is_saved[self.rows] = False
        self.header[0] = 0


def _chosen(numbers: Array) -> tuple[Array, Array]:
    """Which of them stand for rows, and those rows."""
    is_row = numbers[:, 0] >= 0
    return is_row, numbers[is_row, 0].astype(np.int64)


@dataclass(eq=False)
class Distinct(Operation):
    """places[i] is where tokens[i] first comes. There `numbers` has the token, and elsewhere -1."""

    tokens: Value
    count: int
    """Of the table's rows, to which the tokens are clipped."""
    places: Value
    numbers: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.tokens,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.places, self.numbers

    def reference(self, array: Resolve) -> None:
        tokens = to_host(row_numbers(array(self.tokens), self.count))
        _, firsts, which = np.unique(tokens, return_index=True, return_inverse=True)
        numbers = np.where(firsts[which] == np.arange(len(tokens)), tokens, -1)
        for out, values in zip(map(array, self.writes), (firsts[which], numbers), strict=True):
            out[:, 0] = beside(values, out)


@dataclass(eq=False)
class StoreRows(Operation):
    """out[numbers[i]] = rows[i], for distinct numbers. The other rows stay as they are."""

    rows: Value
    numbers: Value
    out: Value
    journal: Journal | None = None
    """It is told of any NaN or infinity."""

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.rows, self.numbers

    @property
    def work(self) -> int:
        return 4 * self.rows.size

    def reference(self, array: Resolve) -> None:
        is_row, numbers = _chosen(array(self.numbers))
        array(self.out)[numbers] = rows = array(self.rows)[is_row]
        if self.journal is not None and not np.isfinite(rows).all():
            self.journal.header["has_fault"] = 1


@dataclass(eq=False)
class SaveRows(Operation):
    """Add these distinct rows of its tables to the journal, if it is open and lacks them."""

    numbers: Value
    tables: tuple[Value, ...]
    journal: Journal
    out: Value
    """The journal's list of rows."""

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.numbers, *self.tables

    @property
    def work(self) -> int:
        return 4 * self.numbers.size

    def reference(self, array: Resolve) -> None:
        if self.journal.is_open[0]:
            self.journal.save(_chosen(array(self.numbers))[1])
