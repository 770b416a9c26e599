"""Stages for formulas."""

from collections.abc import Sequence

from xpnn.backend.cuda.stages import WARP, Access, Cut, Reach, Stage, Tile, Tuning, any_cut, matrix
from xpnn.backend.operations import Map, SumColumns, trace_of
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda import formulas
from xpnn_kernels.expression import Trace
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


def _sums(
    trace: Trace,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sizes: tuple[int, int, int],
    tuning: Tuning,
    by_run: tuple[int, ...] = (),
) -> Stage:
    """`sizes` are the number of rows, the length of a run, and the gap between runs' starts."""
    accesses = [
        Access(tensor, Reach.WINDOW if number in by_run else Reach.ALL)
        for number, tensor in enumerate(inputs)
    ]
    accesses += [Access(tensor, Reach.WINDOW, writes=True) for tensor in outputs]
    arguments = *sizes, *map(matrix, (*inputs, *outputs))
    routine, (runs, cols) = formulas.column_sums(trace, by_run), outputs[0].shape
    return Stage(accesses, routine, (runs, cols), arguments, {Cut.TILES: (1, WARP)}, tuning.threads)


def column_sums(op: SumColumns, tuning: Tuning, in_runs: dict[Tensor, Tensor]) -> list[Stage]:
    """`in_runs` holds, for each earlier sum, the sums of runs that it is the total of.

    A sum that needs such a total, as a variance needs its mean, has each block add up its own copy.
    That saves waiting a launch for it.
    """
    (rows, cols), length = op.shape, tuning.rows_a_sum
    runs, stages, inputs = -(-rows // length), [], list(op.reads)
    by_run = tuple(n for n, one in enumerate(op.inputs) if runs == 1 and one.shape == (1, cols))
    for number, tensor in enumerate(op.inputs):
        partial = in_runs.get(tensor)
        if partial is not None and 1 < runs == partial.shape[0] <= length:
            inputs[number] = copies = Tensor.temporary(partial.shape, partial.dtype)
            copying = trace_of(arithmetic.copy, (partial,), ())
            stages.append(_sums(copying, [partial], [copies], (runs, runs, 0), tuning))
            by_run += (number,)
    sums = op.outputs
    if runs > 1:
        sums = tuple(Tensor.temporary((runs, cols), out.dtype) for out in op.outputs)
    stages.append(_sums(op.trace, inputs, sums, (rows, length, length), tuning, by_run))
    if runs > 1:
        for partial, out in zip(sums, op.outputs, strict=True):
            stages += column_sums(SumColumns(arithmetic.copy, (partial,), (), (out,)), tuning, {})
            in_runs[out] = partial
    return stages
