"""Kernel calls for the operations on the rows of a table that a batch uses."""

import numpy as np

from xpnn.backend.cpu.addresses import matrix
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.table_rows import Distinct, SaveRows, StoreRows
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory, address_of
from xpnn_kernels.cpu.records import DISTINCT, SAVE_ROWS, STORE_ROWS


def distinct_tasks(op: Distinct, parts: int, memory: Memory) -> list[Task]:
    count = op.tokens.shape[0]
    bits = count.bit_length() + 2  # most tokens then find their slot at the first try
    record = memory.record(
        DISTINCT,
        count=count,
        table_rows=op.count,
        slots=memory.scratch(0, "slots", 8 << bits),
        slot_bits=bits,
        tokens=matrix(op.tokens),
        places=matrix(op.places),
        numbers=matrix(op.numbers),
    )
    call = Call(kernel("table_rows", "distinct", op.tokens.dtype), record)
    return [Task(0, call, op.reads, op.writes)]


def store_tasks(op: StoreRows, parts: int, memory: Memory) -> list[Task]:
    (count, cols), dtype, tasks = op.rows.shape, op.rows.dtype, []
    for part, some in enumerate(split(count, parts)):
        rows, numbers = op.rows[some], op.numbers[some]
        record = memory.record(
            STORE_ROWS,
            count=rows.shape[0],
            cols=cols,
            witness=memory.scratch(part, "witness", (cols + 1) * dtype.itemsize),
            journal=0 if op.journal is None else address_of(op.journal.header),
            table=matrix(op.out),
            numbers=matrix(numbers),
            rows=matrix(rows),
        )
        call = Call(kernel("table_rows", "store_rows", dtype), record)
        tasks.append(Task(part, call, [rows, numbers], [op.out]))
    return tasks


def save_tasks(op: SaveRows, parts: int, memory: Memory) -> list[Task]:
    journal, (table_rows, cols) = op.journal, op.tables[0].shape
    record = memory.record(
        SAVE_ROWS,
        count=op.numbers.shape[0],
        cols=cols,
        table_rows=table_rows,
        is_open=address_of(journal.is_open),
        journal=address_of(journal.header),
        saved=address_of(journal.saved),
        is_saved=address_of(journal.is_saved),
        arrays=len(journal.tables),
        tables=memory.table(np.array([*map(address_of, journal.tables)])),
        copies=memory.table(np.array([*map(address_of, journal.copies)])),
        numbers=matrix(op.numbers),
    )
    call = Call(kernel("table_rows", "save_rows", op.numbers.dtype), record)
    return [Task(0, call, op.reads, op.writes)]
