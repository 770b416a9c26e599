"""Rewriting a recorded step so that it does less."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xpnn.backend.loop import Loop
from xpnn.backend.operations import BatchedMatmul, HostCall, Map, Operation, Product, Resolve, Value
from xpnn.backend.tensor import Buffer
from xpnn.backend.views import as_matrix
from xpnn_kernels.cpu.records import MAX_OPERANDS
from xpnn_kernels.formulas.arithmetic import chain


@dataclass(eq=False)
class FusedMatmul(Operation):
    """A product, and a formula that can run on each piece as it is finished."""

    product: Product
    epilogue: Map
    stores_product: bool
    """False if nothing else reads the product, which then need never reach memory."""

    @property
    def work(self) -> int:
        return self.product.work + self.epilogue.work

    @property
    def operand(self) -> int:
        """Which of the epilogue's inputs is the product."""
        return self.epilogue.inputs.index(as_matrix(self.product.out))

    @property
    def reads(self) -> tuple[Value, ...]:
        others = (value for value in self.epilogue.reads if value.buffer != self.product.out.buffer)
        return (*self.product.reads, *others)

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.product.writes + self.epilogue.writes

    def reference(self, array: Resolve) -> None:
        self.product.reference(array)
        self.epilogue.reference(array)


def product_of(operation: Product | FusedMatmul) -> Product:
    return operation.product if isinstance(operation, FusedMatmul) else operation


def readers_of(value: Value, operations: list[Operation]) -> list[Operation]:
    return [op for op in operations if any(read.buffer is value.buffer for read in op.reads)]


def is_deep(product: Product) -> bool:
    """Whether it sums so many rows into so small a result that threads should share the rows.

    Such a product is best left where it is, while those rows are in cache.
    """
    return (
        product.out.ndim == 2
        and product.depth >= max(1024, 4 * max(product.out.shape))
        and product.bias is None
    )


def drop_unused(operations: list[Operation]) -> list[Operation]:
    """Remove work that nothing reads, such as the gradient of the network's input."""
    needed: set[Buffer] = set()
    kept = []
    for operation in reversed(operations):
        if isinstance(operation, HostCall) or any(
            value.buffer in needed or not value.buffer.is_temporary for value in operation.writes
        ):
            kept.append(operation.keeping(needed) if isinstance(operation, Loop) else operation)
            needed.update(value.buffer for value in operation.reads)
    return kept[::-1]


class _Uses:
    """Where in a list of operations each buffer is read and written."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        for position, operation in enumerate(operations):
            for value in operation.reads:
                self.readers[value.buffer].append(position)
            for value in operation.writes:
                self._writers[value.buffer].append(position)

    def is_written_once(self, value: Value, position: int) -> bool:
        return value.buffer.is_temporary and self._writers[value.buffer] == [position]

    def can_sink(
        self, operation: Operation, position: int, out: Value, reader: Map, to: int
    ) -> bool:
        """Whether the operation can wait for `reader`, which takes its result whole and once."""
        writes = (write for value in operation.reads for write in self._writers[value.buffer])
        return (
            position < to
            and self.is_written_once(out, position)
            and out.is_contiguous
            and reader.shape == as_matrix(out).shape
            and as_matrix(out) in reader.inputs
            and self.readers[out.buffer].count(to) == 1
            and not any(position < write <= to for write in writes)
        )


def chain_maps(operations: Sequence[Any], takes_reductions: bool = False) -> list[Any]:
    """Make one pass of an elementwise formula and the next, such as batch norm and its activation.

    The next may sum along rows only with `takes_reductions`, since no product could then run both.
    """
    uses, fused = _Uses(operations), dict(enumerate(operations))
    for position, original in enumerate(operations):
        first = fused[position]
        if not isinstance(first, Map) or not first.trace.is_elementwise:
            continue
        out, *others = first.outputs
        readers = uses.readers[out.buffer]
        if not readers or any(
            min(uses.readers[other.buffer], default=0) <= readers[0] for other in others
        ):
            continue
        second = fused.get(readers[0])
        if (
            isinstance(second, Map)
            and (takes_reductions or second.trace.is_elementwise)
            and len(first.reads + first.writes + second.reads + second.writes) <= MAX_OPERANDS
            and all(uses.is_written_once(value, position) for value in original.writes)
            and uses.can_sink(first, position, out, second, readers[0])
        ):
            del fused[position]
            fused[readers[0]] = _chained(first, second, keeps_link=len(readers) > 1)
    return list(fused.values())


def _chained(first: Map, second: Map, keeps_link: bool) -> Map:
    link = second.inputs.index(first.outputs[0])
    inputs = first.inputs + second.inputs[:link] + second.inputs[link + 1 :]
    counts = len(first.inputs), len(second.inputs) - 1, len(first.per_row)
    formula = chain(first.formula, second.formula, counts, link, keeps_link)
    outputs = second.outputs + first.outputs[0 if keeps_link else 1 :]
    return Map(formula, inputs, first.per_row + second.per_row, outputs)


def fuse(operations: list[Operation]) -> list[Operation]:
    """Chain formulas, then move each product down to its first reader, where that is a formula.

    This joins a layer to its activation, and a weight's gradient to its update. Stacked products
    are never split by columns, so they can take a formula that needs whole rows, such as softmax.
    """
    operations = chain_maps(
        [replace(op, body=fuse(op.body)) if isinstance(op, Loop) else op for op in operations]
    )
    uses, fused = _Uses(operations), dict(enumerate(operations))
    for position, product in enumerate(operations):
        if not isinstance(product, Product) or is_deep(product):
            continue
        readers = uses.readers[product.out.buffer]
        reader = fused.get(readers[0]) if readers else None
        if (
            isinstance(reader, Map)
            and (reader.trace.is_elementwise or isinstance(product, BatchedMatmul))
            and uses.can_sink(product, position, product.out, reader, readers[0])
        ):
            del fused[position]
            fused[readers[0]] = FusedMatmul(product, reader, stores_product=len(readers) > 1)
    return list(fused.values())
