"""The kernel that runs any traced formula over the rows of its operands.

Reductions that do not depend on each other share a pass along the row, and the outputs are a last
pass. A pass recomputes what it needs from the inputs, which are in cache by then. Only a costly
function's values, such as softmax's powers, are kept from one pass to the next.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from llvmlite import ir

from xpnn_kernels.cpu.assembly import Handwritten
from xpnn_kernels.cpu.records import CACHE_LINE, MAP, MATRIX, SUM_RUN, field_offset
from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.vectors import I64, Vectors
from xpnn_kernels.elementary import ELEMENTARY
from xpnn_kernels.expression import COMPARISONS, REDUCTIONS, Expression, Trace

_FLOAT = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INTEGER = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_xor": "xor",
    "left_shift": "shl",
}
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "copysign": "copysign"}
_IDENTITIES = {"sum": 0.0, "max": float("-inf")}

# Expressions are not hashable, since == builds one. Holding the node keeps its id from reuse.
Known = dict[int, tuple[Expression, ir.Value]]


def _operation(vectors: Vectors, op: str, node: Expression, *args: ir.Value) -> ir.Value:
    builder = vectors.builder
    if op == "constant":
        return vectors.constant(node.value, node.dtype)
    kind = node.args[-1].dtype.kind
    if op == "where":
        return builder.select(*args)
    if op == "view":
        return builder.bitcast(args[0], vectors.type(node.dtype))
    if op == "astype":
        return vectors.convert(args[0], node.args[0].dtype, node.dtype)
    if op in COMPARISONS:
        compare = {"f": builder.fcmp_ordered, "i": builder.icmp_signed, "u": builder.icmp_unsigned}
        return compare[kind](COMPARISONS[op], *args)
    if op == "right_shift":
        return builder.ashr(*args) if kind == "i" else builder.lshr(*args)
    if kind != "f":
        return getattr(builder, _INTEGER[op])(*args)
    if op == "negative":
        return builder.fneg(*args)
    if op in ("maximum", "minimum"):
        return getattr(vectors, op)(*args)
    if op in _INTRINSICS:
        return vectors.intrinsic(_INTRINSICS[op], *args)
    return getattr(builder, _FLOAT[op])(*args, flags=("contract",))


def _identity(vectors: Vectors, reduction: Expression) -> ir.Value:
    return vectors.constant(_IDENTITIES[reduction.op], reduction.dtype)


def _combine(vectors: Vectors, reduction: Expression, a: ir.Value, b: ir.Value) -> ir.Value:
    return _operation(vectors, REDUCTIONS[reduction.op], reduction, a, b)


def _costly(roots: Iterable[Expression]) -> set[int]:
    """The elementary functions that a pass for these computes at each element, by `id`."""
    seen: dict[int, Expression] = {}
    waiting = list(roots)
    while waiting:
        if id(node := waiting.pop()) not in seen and not node.per_row:
            seen[id(node)] = node
            waiting += node.args
    return {key for key, node in seen.items() if node.op in ELEMENTARY}


class _Row:
    """Emits a formula for one row, given the address at which each operand's row starts."""

    def __init__(self, vectors: Vectors, trace: Trace, starts: list[ir.Value]) -> None:
        self.vectors, self.trace = vectors, trace
        self.inputs, self.outputs = starts[: len(trace.inputs)], starts[len(trace.inputs) :]
        self.per_row: Known = {}
        self._places: dict[int, ir.Value] = {}
        """Where the values that several passes need are kept."""
        self._is_kept: set[int] = set()

    def emit(self, cols: ir.Value, scratch: ir.Value) -> None:
        vectors = self.vectors
        passes = [[n for n in nodes if n.op in REDUCTIONS] for nodes in self.trace.by_pass]
        needs = [_costly(node.args[0] for node in reductions) for reductions in passes]
        uses = Counter(chain(*needs, _costly(self.trace.outputs)))
        for node in self.trace.nodes:
            if uses[id(node)] > 1:
                self._places[id(node)] = scratch
                scratch = vectors.offset(scratch, cols, node.dtype.itemsize)
                scratch = vectors.offset(scratch, 2, CACHE_LINE)
        for nodes, reductions, costly in zip(self.trace.by_pass, passes, needs, strict=True):
            if reductions:
                self._reduce(reductions, cols)
                self._is_kept |= costly & self._places.keys()
            for node in nodes:
                if node.per_row:
                    self.value(node, self.per_row, None, None)
        vectors.along_row(cols, self._store)
        for node, start in zip(self.trace.outputs, self.outputs, strict=True):
            if node.per_row:
                vectors.store_first_lane(self.per_row[id(node)][1], start)

    def value(self, node: Expression, known: Known, col: ir.Value, mask: ir.Value) -> ir.Value:
        vectors = self.vectors
        if id(node) in known:
            return known[id(node)][1]
        if (place := self._places.get(id(node))) is not None:
            place = vectors.offset(place, col, node.dtype.itemsize)
        if id(node) in self._is_kept:
            return vectors.load(place, None, node.dtype)
        args = [self.value(arg, known, col, mask) for arg in node.args]
        if node.op == "input" and node.per_row:
            value = vectors.broadcast(self.inputs[node.value], node.dtype)
        elif node.op == "input":
            address = vectors.offset(self.inputs[node.value], col, node.dtype.itemsize)
            value = vectors.load(address, mask, node.dtype)
        elif node.op in ELEMENTARY:
            value = self.value(ELEMENTARY[node.op](*node.args), known, col, mask)
        else:
            value = _operation(vectors, node.op, node, *args)
        if place is not None:
            vectors.store(value, place)
        known[id(node)] = node, value
        return value

    def _reduce(self, nodes: list[Expression], cols: ir.Value) -> None:
        vectors, builder = self.vectors, self.vectors.builder
        totals = [(node, vectors.variable(_identity(vectors, node))) for node in nodes]

        def accumulate(col: ir.Value, mask: ir.Value | None) -> None:
            known = dict(self.per_row)
            for node, total in totals:
                value = self.value(node.args[0], known, col, mask)
                if mask is not None:
                    value = builder.select(mask, value, _identity(vectors, node))
                builder.store(_combine(vectors, node, builder.load(total), value), total)

        vectors.along_row(cols, accumulate, [total for node, total in totals if node.op == "sum"])
        for node, total in totals:
            combine = partial(_combine, vectors, node)
            self.per_row[id(node)] = node, vectors.across_lanes(combine, builder.load(total))

    def _store(self, col: ir.Value, mask: ir.Value | None) -> None:
        known = dict(self.per_row)
        # Every load comes before any store, since an output may replace an input.
        results = [
            (self.value(node, known, col, mask), start, node.dtype.itemsize)
            for node, start in zip(self.trace.outputs, self.outputs, strict=True)
            if not node.per_row
        ]
        for value, start, itemsize in results:
            self.vectors.store(value, self.vectors.offset(start, col, itemsize), mask)


def _registers(trace: Trace) -> int:
    """A polynomial is one long chain of instructions, and two chains keep more units busy."""
    has_chain = any(node.op in ELEMENTARY for node in trace.nodes)
    return 2 if has_chain and not host().has_mask_registers else 1


Corners = list[tuple[ir.Value, ir.Value]]


def _kernel(
    trace: Trace, emit: Callable[[Vectors, ir.Value, Corners, ir.Value, ir.Value], None]
) -> Handwritten:
    """`emit` gets the record, each operand's address and row stride, and the window's size."""
    operands = trace.inputs + trace.outputs

    def run(builder: ir.IRBuilder, record: ir.Value, step: ir.Value) -> None:
        vectors = Vectors(builder, trace.outputs[0].dtype, _registers(trace))
        row, col, rows, cols, gapless_cols = (
            vectors.entry(builder.add(record, I64(field_offset(MAP, name))), 0)
            for name in ("row", "col", "rows", "cols", "gapless_cols")
        )
        is_one_row = builder.icmp_signed("==", cols, gapless_cols)  # which has one ragged end
        cols = builder.select(is_one_row, builder.mul(rows, cols), cols)
        rows = builder.select(is_one_row, I64(1), rows)

        def field(position: int, name: str) -> ir.Value:
            at = field_offset(MAP, "operands") + position * MATRIX.itemsize
            return vectors.entry(builder.add(record, I64(at + field_offset(MATRIX, name))), 0)

        corners = []
        for position, node in enumerate(operands):
            stride = field(position, "row_stride")
            start = vectors.offset(field(position, "address"), step, field(position, "step_stride"))
            start = vectors.offset(start, col, 0 if node.per_row else node.dtype.itemsize)
            corners.append((vectors.offset(start, row, stride), stride))
        emit(vectors, record, corners, rows, cols)

    return Handwritten(run)


def _row(vectors: Vectors, trace: Trace, corners: Corners, index: ir.Value) -> _Row:
    return _Row(
        vectors, trace, [vectors.offset(corner, index, stride) for corner, stride in corners]
    )


def _is_column(builder: ir.IRBuilder, trace: Trace, corners: Corners, cols: ir.Value) -> ir.Value:
    """Whether rows have one element, and each operand's are adjacent or, for an input, the same."""
    answer = builder.icmp_signed("==", cols, I64(1))
    for position, node in enumerate(trace.inputs + trace.outputs):
        stride = corners[position][1]
        fits = builder.icmp_signed("==", stride, I64(node.dtype.itemsize))
        if position < len(trace.inputs):
            fits = builder.or_(fits, builder.icmp_signed("==", stride, I64(0)))
        answer = builder.and_(answer, fits)
    return answer


def _down_column(
    vectors: Vectors, trace: Trace, corners: Corners, row: ir.Value, mask: ir.Value | None
) -> None:
    """With one output, such as a regression's, a lane takes a row, and a reduction does nothing."""
    builder, emitter = vectors.builder, _Row(vectors, trace, [])
    known: Known = {}
    for node, (corner, stride) in zip(trace.inputs, corners, strict=False):
        value = vectors.variable(vectors.broadcast(corner, node.dtype))
        with builder.if_then(builder.icmp_signed("!=", stride, I64(0))):
            builder.store(
                vectors.load(vectors.offset(corner, row, stride), mask, node.dtype), value
            )
        known[id(node)] = node, builder.load(value)
    for node in trace.reductions:
        known[id(node)] = node, emitter.value(node.args[0], known, None, None)
    results = [emitter.value(node, known, None, None) for node in trace.outputs]
    for result, (corner, stride) in zip(results, corners[len(trace.inputs) :], strict=True):
        vectors.store(result, vectors.offset(corner, row, stride), mask)


def formula(trace: Trace) -> Handwritten:
    """Operands are contiguous along a row. Takes a `MAP` record."""

    def emit(
        vectors: Vectors, record: ir.Value, corners: Corners, rows: ir.Value, cols: ir.Value
    ) -> None:
        scratch = vectors.entry(vectors.offset(record, 1, field_offset(MAP, "kept")), 0)

        def by_rows() -> None:
            with vectors.loop(rows) as index:
                _row(vectors, trace, corners, index).emit(cols, scratch)

        if not trace.reductions:
            by_rows()
            return
        builder = vectors.builder
        with builder.if_else(_is_column(builder, trace, corners, cols)) as (column, matrix):
            with column:
                vectors.along_row(rows, partial(_down_column, vectors, trace, corners))
            with matrix:
                by_rows()

    return _kernel(trace, emit)


def column_sums(trace: Trace) -> Handwritten:
    """As `formula`, but each output is one row, the sum of all the result's rows.

    A run of rows is summed in registers, and then added to the record's float64 totals.
    """

    def emit(
        vectors: Vectors, record: ir.Value, corners: Corners, rows: ir.Value, cols: ir.Value
    ) -> None:
        builder, size = vectors.builder, vectors.dtype.itemsize
        outputs = [corner for corner, _ in corners[len(trace.inputs) :]]
        totals = vectors.entry(builder.add(record, I64(field_offset(MAP, "totals"))), 0)
        with vectors.loop(builder.udiv(builder.add(rows, I64(SUM_RUN - 1)), I64(SUM_RUN))) as run:
            first, is_first = builder.mul(run, I64(SUM_RUN)), builder.icmp_signed("==", run, I64(0))
            left = builder.sub(rows, first)
            count = builder.select(builder.icmp_signed("<", left, I64(SUM_RUN)), left, I64(SUM_RUN))

            def add_run(col: ir.Value, mask: ir.Value | None) -> None:
                sums = [vectors.variable(vectors.constant(0)) for _ in outputs]
                with vectors.loop(count) as index:
                    row = _row(vectors, trace, corners, builder.add(first, index))
                    known: Known = {}
                    for node, total in zip(trace.outputs, sums, strict=True):
                        builder.store(
                            builder.fadd(builder.load(total), row.value(node, known, col, mask)),
                            total,
                        )
                for number, (start, total) in enumerate(zip(outputs, sums, strict=True)):
                    place = vectors.offset(totals, vectors.offset(col, number, cols), 8)
                    rounded = vectors.carry(builder.load(total), place, is_first, mask)
                    vectors.store(rounded, vectors.offset(start, col, size), mask)

            vectors.along_row(cols, add_run)

    return _kernel(trace, emit)
