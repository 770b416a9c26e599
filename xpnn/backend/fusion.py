"""Rewriting a recorded step so that it does less."""

from collections import defaultdict
from dataclasses import dataclass

from xpnn.backend.operations import HostCall, Map, Matmul, Operation, Resolve, Value
from xpnn.backend.tensor import Buffer


@dataclass(eq=False)
class FusedMatmul(Operation):
    """A product, and an elementwise formula that can run on each piece as it is finished."""

    product: Matmul
    epilogue: Map
    stores_product: bool
    """False if nothing else reads the product, which then need never reach memory."""

    @property
    def reads(self) -> tuple[Value, ...]:
        others = (value for value in self.epilogue.reads if value != self.product.out)
        return (*self.product.reads, *others)

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.product.writes + self.epilogue.writes

    def reference(self, array: Resolve) -> None:
        self.product.reference(array)
        self.epilogue.reference(array)


def drop_unused(operations: list[Operation]) -> list[Operation]:
    """Remove work that nothing reads, such as the gradient of the network's input."""
    needed: set[Buffer] = set()
    kept = []
    for operation in reversed(operations):
        if isinstance(operation, HostCall) or any(
            value.buffer in needed or not value.buffer.is_temporary for value in operation.writes
        ):
            needed.update(value.buffer for value in operation.reads)
            kept.append(operation)
    return kept[::-1]


def fuse(operations: list[Operation]) -> list[Operation]:
    """Move each product down to its first reader, where that is an elementwise formula.

    This joins a layer to its activation, and a weight's gradient to its update.
    """
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for position, operation in enumerate(operations):
        for value in operation.reads:
            readers[value.buffer].append(position)
        for value in operation.writes:
            writers[value.buffer].append(position)

    fused: dict[int, Operation] = dict(enumerate(operations))
    for position, product in enumerate(operations):
        if not isinstance(product, Matmul) or not (uses := readers[product.out.buffer]):
            continue
        first, reader = uses[0], fused[uses[0]]
        if (
            isinstance(reader, Map)
            and reader.trace.is_elementwise
            and reader.shape == product.out.shape
            and product.out in reader.inputs
            and uses.count(first) == 1
            and product.out.buffer.is_temporary
            and writers[product.out.buffer] == [position]
            and not any(
                position < write <= first
                for value in product.reads
                for write in writers[value.buffer]
            )
        ):
            del fused[position]
            fused[first] = FusedMatmul(product, reader, stores_product=len(uses) > 1)
    return list(fused.values())
