"""Stages for formulas."""

from xpnn.backend.cuda.stages import WARP, Access, Cut, Reach, Stage, Tile, Tuning, any_cut, matrix
from xpnn.backend.operations import Map, SumColumns
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda import formulas
from xpnn_kernels.formulas import arithmetic


def mapping(op: Map, tuning: Tuning) -> Stage:
    shape = op.shape

    def reach(tensor: Tensor) -> Reach:
        if tensor.shape == shape:
            return Reach.WINDOW
        return Reach.ROWS if tensor.shape[0] == shape[0] else Reach.ALL

    accesses = [Access(tensor, reach(tensor)) for tensor in op.reads]
    accesses += [Access(tensor, reach(tensor), writes=True) for tensor in op.writes]
    cuts: dict[Cut, Tile | None] = {Cut.ROWS: None}
    if op.trace.is_elementwise:
        cuts = any_cut(shape, tuning)
    arguments = tuple(map(matrix, op.reads + op.writes))
    scratch = tuning.threads if op.trace.reductions else 0
    return Stage(accesses, formulas.mapping(op.trace), shape, arguments, cuts, scratch)


def column_sums(op: SumColumns, tuning: Tuning) -> list[Stage]:
    rows, cols = op.shape
    runs = -(-rows // tuning.rows_a_sum)
    sums = op.outputs
    if runs > 1:
        sums = tuple(Tensor.temporary((runs, cols), out.dtype) for out in op.outputs)
    accesses = [Access(tensor, Reach.ALL) for tensor in op.reads]
    accesses += [Access(tensor, Reach.WINDOW, writes=True) for tensor in sums]
    arguments = rows, tuning.rows_a_sum, *map(matrix, op.reads + sums)
    routine, tile = formulas.column_sums(op.trace), (1, WARP)
    stages = [Stage(accesses, routine, (runs, cols), arguments, {Cut.TILES: tile}, tuning.threads)]
    if runs > 1:
        for partial, out in zip(sums, op.outputs, strict=True):
            stages += column_sums(SumColumns(arithmetic.copy, (partial,), (), (out,)), tuning)
    return stages
