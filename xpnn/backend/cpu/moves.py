"""Kernel calls for the operations that move rows about."""

from dataclasses import replace

import numpy as np

from xpnn.backend.cpu.addresses import matrix, offsets
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.operations import Copy, Gather, Lookup, ScatterAdd
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import COPY, GATHER, LOOKUP, SUM_RUN, TALLY

_SHORT_AXIS = 8


def gather_task(
    op: Gather,
    source: int,
    part: int,
    rows: slice,
    memory: Memory,
    first_col: int = 0,
    row_table: int = 0,
) -> Task:
    stored = np.dtype(np.uint8) if op.source.dtype == bool else op.source.dtype
    name = "gather_sparse" if op.source.is_sparse else "gather"
    indices, out = op.indices[rows], op.out[rows]
    record = memory.record(
        GATHER,
        rows=out.shape[0],
        cols=out.shape[1],
        first_col=first_col,
        source=source,
        row_table=row_table and row_table + 8 * rows.start,
        indices=matrix(indices),
        out=matrix(out),
    )
    return Task(part, Call(kernel("gather", name, stored, out.dtype), record), [indices], [out])


def _simplified(source: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """The same copy in the order of out's memory, with as few axes as can be, but at least two."""
    axes = [(1, 0, 0), (1, 0, 0)]
    every = zip(out.shape, source.strides, out.strides, strict=True)
    for size, here, there in sorted(every, key=lambda axis: -axis[2]):
        if axes[-1][1:] == (size * here, size * there):
            axes[-1] = (axes[-1][0] * size, here, there)
        elif size > 1:
            axes.append((size, here, there))
    if axes[-1][0] < min(_SHORT_AXIS, axes[-2][0]) and axes[-1][1:] != (1, 1):
        axes[-2:] = axes[-1], axes[-2]  # a long inner loop matters more than the order
    shape, source_strides, out_strides = zip(*axes, strict=True)
    return replace(source, shape=shape, strides=source_strides), replace(
        out, shape=shape, strides=out_strides
    )


def copy_tasks(op: Copy, parts: int, memory: Memory) -> list[Task]:
    function, tasks = kernel("moves", "copy", op.out.dtype), []
    for part, some in enumerate(split(op.out.shape[0], parts)):
        source, out = _simplified(op.source[some], op.out[some])
        starts = offsets(source, slice(-2))
        record = memory.record(
            COPY,
            count=len(starts),
            source_offsets=memory.table(starts),
            out_offsets=memory.table(offsets(out, slice(-2))),
            rows=out.shape[-2],
            cols=out.shape[-1],
            source=matrix(source),
            out=matrix(out),
        )
        tasks.append(Task(part, Call(function, record), [source], [out]))
    return tasks


def _table_call(
    name: str, table: Tensor, tokens: Tensor, rows: Tensor, memory: Memory, **fields: int
) -> Call:
    assert table.is_contiguous
    record = memory.record(
        LOOKUP,
        count=rows.shape[0],
        cols=rows.shape[1],
        table_rows=table.shape[0],
        table=matrix(table),
        tokens=matrix(tokens),
        rows=matrix(rows),
        **fields,
    )
    return Call(kernel("moves", name, table.dtype), record)


def lookup_tasks(op: Lookup, parts: int, memory: Memory) -> list[Task]:
    tasks = []
    for part, rows in enumerate(split(op.out.shape[0], parts)):
        tokens, out = op.tokens[rows], op.out[rows]
        call = _table_call("lookup", op.table, tokens, out, memory)
        tasks.append(Task(part, call, [op.table, tokens], [out]))
    return tasks


def scatter_task(op: ScatterAdd, part: int, memory: Memory, own: slice | None = None) -> Task:
    own = own or slice(0, op.out.shape[0])
    (count, cols), tokens = op.rows.shape, own.stop - own.start
    call = _table_call(
        "scatter_add",
        op.out,
        op.tokens,
        op.rows,
        memory,
        first=own.start,
        stop=own.stop,
        tallies=memory.scratch(part, "tallies", tokens * TALLY.itemsize),
        totals=memory.totals(part, min(tokens, count // SUM_RUN) * cols),
    )
    return Task(part, call, op.reads, [op.out[own]])


def scatter_tasks(op: ScatterAdd, parts: int, memory: Memory) -> list[Task]:
    """Each thread keeps to its own rows of the table."""
    slices = enumerate(split(op.out.shape[0], parts))
    return [scatter_task(op, part, memory, own) for part, own in slices]
