"""The source of a routine for any traced formula. Its operands are the inputs, then the outputs.

Numba widens integers and mixes literals in as float64, so every value is cast back to its dtype.
"""

import math
from collections.abc import Collection
from functools import cache

from xpnn_kernels.expression import COMPARISONS, REDUCTIONS, Expression, Trace

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
    **COMPARISONS,
}
_LIBRARY = ("exp", "expm1", "log", "log1p", "tanh", "erfc", "sqrt", "sin", "cos")
_TEMPLATES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _OPERATORS.items()},
    **{op: f"math.{op}({{0}})" for op in _LIBRARY},
    "ndtr": "{real}(0.5) * {real}(math.erfc({0} * {real}(-0.7071067811865476)))",
    "copysign": "math.copysign({0}, {1})",
    "floor": "{real}(math.floor({0})) if abs({0}) < {real}(2**52) else {0}",
    "negative": "-{0}",
    "absolute": "abs({0})",
    "maximum": "blocks.maximum({0}, {1})",
    "minimum": "blocks.minimum({0}, {1})",
    "sign": "{real}(1) if {0} > {real}(0) else {real}(-1) if {0} < {real}(0) else {0}",
    "where": "{1} if {0} else {2}",
    "astype": "{0}",
}
_UNPACKING = "top, bottom, left, right, lane_bits, threads = window"


def is_supported(trace: Trace) -> bool:
    known = {"input", "constant", *REDUCTIONS, *_TEMPLATES}
    return all(node.op in known for node in trace.nodes) and all(
        node.dtype.kind == "f" for node in trace.reductions
    )


def _literal(node: Expression) -> str:
    value = float(node.value) if node.dtype.kind == "f" else int(node.value)
    return repr(value) if math.isfinite(value) else f"{'-' * (value < 0)}math.{abs(value)}"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _new_sum(total: str) -> str:
    return f"{total} = {total}_excess = real(0)"


def _addition(total: str, term: str) -> str:
    return f"{total}, {total}_excess = blocks.add(real, {total}, {total}_excess, {term})"


class _Writer:
    def __init__(self, trace: Trace, by_run: Collection[int] = ()) -> None:
        self.trace, self._by_run = trace, by_run
        self._names = {id(node): f"v{number}" for number, node in enumerate(trace.nodes)}
        self.outputs = [(f"out{n}", node) for n, node in enumerate(trace.outputs)]
        self.known_for_row: set[int] = set()

    def name(self, node: Expression) -> str:
        return self._names[id(node)]

    def lines(self, node: Expression, known: set[int]) -> list[str]:
        """Those that compute a node and what it needs, all of which become known."""
        if id(node) in known:
            return []
        before = [line for arg in node.args for line in self.lines(arg, known)]
        if node.op == "input":
            row = "run" if node.value in self._by_run else "row"
            value = f"blocks.load(in{node.value}, {row}, {0 if node.per_row else 'col'})"
        elif node.op == "constant":
            value = _literal(node)
        else:
            value = _TEMPLATES[node.op].format(*map(self.name, node.args), real=node.dtype)
        known.add(id(node))
        cast = "" if node.dtype.kind == "b" else node.dtype.name
        return [*before, f"{self.name(node)} = {cast}({value})"]

    def per_row(self) -> list[str]:
        """Each reduction is a pass along the row, which recomputes what it needs."""
        lines = []
        for node in self.trace.nodes:
            if node.op in REDUCTIONS:
                lines += self._reduction(node)
                self.known_for_row.add(id(node))
            elif node.per_row:
                lines += self.lines(node, self.known_for_row)
        return lines

    def _reduction(self, node: Expression) -> list[str]:
        total, term, takes_max = self.name(node), self.name(node.args[0]), node.op == "max"
        if takes_max:
            start = f"{total} = {node.dtype}(-math.inf)"
            step = f"{total} = blocks.maximum({total}, {term})"
        else:
            start, step = _new_sum(total), _addition(total, term)
        body = [*self.lines(node.args[0], set(self.known_for_row)), step]
        return [
            start,
            "for col in cols:",
            *_indented(body),
            f"{total} = blocks.along_row(window, shared, {total}, {takes_max})",
        ]

    def elements(self) -> list[str]:
        known = set(self.known_for_row)
        return [line for node in self.trace.outputs for line in self.lines(node, known)]

    def stores(self, per_row: bool) -> list[str]:
        return [
            f"blocks.store({out}, row, {0 if per_row else 'col'}, {self.name(node)})"
            for out, node in self.outputs
            if node.per_row == per_row
        ]

    def function(self, extra: list[str], body: list[str]) -> str:
        inputs = [f"in{number}" for number in range(len(self.trace.inputs))]
        names = ["window", "shared", "real", *extra, *inputs, *(out for out, _ in self.outputs)]
        return "\n".join([f"def formula({', '.join(names)}):", *_indented(body), ""])


@cache
def mapping(trace: Trace) -> str:
    """Stores the formula's results. Unless it is elementwise, its windows must be whole rows."""
    writer = _Writer(trace)
    body = writer.per_row()
    # Every load comes before any store, since an output may replace an input.
    if stores := writer.stores(per_row=False):
        body += ["for col in cols:", *_indented(writer.elements() + stores)]
    if trace.is_elementwise:
        loop = ["cols = blocks.own_cols(window)", "for row in blocks.own_rows(window):"]
        return writer.function([], loop + _indented(body))

    if stores := writer.stores(per_row=True):
        body += ["cuda.syncthreads()", "if is_live and blocks.lane(window) == 0:"]
        body += _indented(stores)
    # Threads past the last row must still reach each barrier, so they take a row of no columns.
    start = [
        "is_live = first + blocks.group(window) < bottom",
        "row = min(first + blocks.group(window), bottom - 1)",
        "end = right if is_live else left",
        "cols = blocks.own_cols((top, bottom, left, end, lane_bits, threads))",
    ]
    loop = [
        _UNPACKING,
        "for first in range(top, bottom, blocks.groups(window)):",
    ]
    return writer.function([], loop + _indented(start + body))


@cache
def column_sums(trace: Trace, by_run: tuple[int, ...] = ()) -> str:
    """Row i of each output is the sum of an elementwise result over run i of the `rows`.

    Runs are `length` long and start `gap` apart. The inputs numbered in `by_run` have a row a run.
    """
    writer = _Writer(trace, by_run)
    totals = [(f"total{n}", out, node) for n, (out, node) in enumerate(writer.outputs)]
    additions = [_addition(total, writer.name(node)) for total, _, node in totals]
    body = [
        "col = first + blocks.lane(window)",
        "end = min(run * gap + length, rows) if col < right else 0",
        *(_new_sum(total) for total, _, _ in totals),
        "for row in range(run * gap + blocks.group(window), end, blocks.groups(window)):",
        *_indented(writer.elements() + additions),
        *(f"{total} = blocks.down_column(window, shared, {total})" for total, _, _ in totals),
        "if col < right and blocks.group(window) == 0:",
        *_indented([f"blocks.store({out}, run, col, {total})" for total, out, _ in totals]),
    ]
    loop = ["for first in range(left, right, 1 << lane_bits):", *_indented(body)]
    lines = [_UNPACKING, "for run in range(top, bottom):"]
    return writer.function(["rows", "length", "gap"], lines + _indented(loop))
