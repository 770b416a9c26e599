"""Stages for an embedding and its gradient."""

import numpy as np

from xpnn.backend.cuda.stages import (
    BLOCKS_TO_FILL,
    WARP,
    Access,
    Cut,
    Reach,
    Stage,
    Tile,
    Tuning,
    any_cut,
    matrix,
)
from xpnn.backend.operations import Lookup, ScatterAdd
from xpnn.backend.tensor import Tensor


def look_up(op: Lookup, tuning: Tuning) -> Stage:
    accesses = [
        Access(op.table, Reach.ALL),
        Access(op.tokens, Reach.ROWS),
        Access(op.out, Reach.WINDOW, writes=True),
    ]
    arguments = matrix(op.table), op.table.shape[0], matrix(op.tokens), matrix(op.out)
    return Stage(accesses, "tokens.look_up", op.out.shape, arguments, any_cut(op.out.shape, tuning))


def sorted_keys(tokens: Tensor, count: int, tuning: Tuning) -> tuple[list[Stage], Tensor]:
    """These need only the tokens, so they share the launches of the forward pass."""
    length = tokens.shape[0]
    keys = Tensor.temporary((length, 1), np.dtype(np.int64))
    accesses = [Access(tokens, Reach.ROWS), Access(keys, Reach.WINDOW, writes=True)]
    arguments = count, length, matrix(tokens), matrix(keys)
    stages = [Stage(accesses, "tokens.make_keys", (length, 1), arguments, {Cut.ROWS: None})]
    run, longer = 1, tuning.first_sorted_run
    while run < length:
        merged = Tensor.temporary(keys.shape, keys.dtype)
        accesses = [Access(keys, Reach.ALL), Access(merged, Reach.ALL, writes=True)]
        sizes = length, run, min(longer, length)
        shape, operands = (length, WARP), (*sizes, matrix(keys), matrix(merged))
        stages.append(
            Stage(accesses, "tokens.merge", shape, operands, {Cut.ROWS: None}, tuning.threads)
        )
        keys, run, longer = merged, longer, longer * WARP
    return stages, keys


def scatter_add(op: ScatterAdd, tuning: Tuning) -> list[Stage]:
    (count, width), length = op.out.shape, op.rows.shape[0]
    sorting, keys = sorted_keys(op.tokens, count, tuning)
    accesses = [
        Access(op.rows, Reach.ALL),
        Access(keys, Reach.ALL),
        Access(op.out, Reach.WINDOW, writes=True),
    ]
    arguments = length, tuning.few_repeats, *map(matrix, (op.rows, keys, op.out))
    # Where the rows are few or each is summed often, a block takes a piece of one.
    tile = max(-(-count // (16 * BLOCKS_TO_FILL)), tuning.threads // WARP), width
    if count < BLOCKS_TO_FILL or 4 * length > count * tuning.few_repeats:
        tile = 1, WARP
    cuts: dict[Cut, Tile | None] = {Cut.TILES: tile}
    return [
        *sorting,
        Stage(accesses, "tokens.scatter_add", (count, width), arguments, cuts, tuning.threads),
    ]
