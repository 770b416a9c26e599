"""Stages for the operations on the rows of a table that a batch uses."""

from xpnn.backend.cuda.stages import Access, Cut, Reach, Stage, Tuning, any_cut, matrix
from xpnn.backend.cuda.tokens import sorted_keys
from xpnn.backend.table_rows import Distinct, StoreRows


def distinct(op: Distinct, tuning: Tuning) -> list[Stage]:
    sorting, keys = sorted_keys(op.tokens, op.count, tuning)
    accesses = [
        Access(op.tokens, Reach.ROWS),
        Access(keys, Reach.ALL),
        *(Access(out, Reach.WINDOW, writes=True) for out in op.writes),
    ]
    arguments = op.count, keys.shape[0], *map(matrix, (op.tokens, keys, *op.writes))
    cuts = dict.fromkeys([Cut.ROWS])
    return [*sorting, Stage(accesses, "table_rows.distinct", op.tokens.shape, arguments, cuts)]


def store_rows(op: StoreRows, tuning: Tuning) -> Stage:
    accesses = [
        Access(op.rows, Reach.WINDOW),
        Access(op.numbers, Reach.ROWS),
        Access(op.out, Reach.ALL, writes=True),
    ]
    shape, arguments = op.rows.shape, tuple(map(matrix, (op.rows, op.numbers, op.out)))
    return Stage(accesses, "table_rows.store_rows", shape, arguments, any_cut(shape, tuning))
