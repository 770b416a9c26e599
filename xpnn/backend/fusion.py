"""Rewriting a recorded step so that it does less."""

from collections import defaultdict
from dataclasses import dataclass

from xpnn.backend.operations import BatchedMatmul, HostCall, Map, Operation, Product, Resolve, Value
from xpnn.backend.tensor import Buffer
from xpnn.backend.views import as_matrix


@dataclass(eq=False)
class FusedMatmul(Operation):
    """A product, and a formula that can run on each piece as it is finished."""

    product: Product
    epilogue: Map
    stores_product: bool
    """False if nothing else reads the product, which then need never reach memory."""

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
            needed.update(value.buffer for value in operation.reads)
            kept.append(operation)
    return kept[::-1]


def fuse(operations: list[Operation]) -> list[Operation]:
    """Move each product down to its first reader, where that is an elementwise formula.

    This joins a layer to its activation, and a weight's gradient to its update. Stacked products
    are never split by columns, so they can take a formula that needs whole rows, such as softmax.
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
        if (
            not isinstance(product, Product)
            or is_deep(product)
            or not (uses := readers[product.out.buffer])
        ):
            continue
        first, reader = uses[0], fused[uses[0]]
        if (
            isinstance(reader, Map)
            and (reader.trace.is_elementwise or isinstance(product, BatchedMatmul))
            and product.out.is_contiguous
            and reader.shape == as_matrix(product.out).shape
            and as_matrix(product.out) in reader.inputs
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
