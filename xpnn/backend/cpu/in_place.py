"""Multiplying rows where they lie in the data set, when nothing else needs them gathered.

The tiles find each row through a table anyway, so the gather only has to fill that table.
"""

from xpnn.backend.cpu.blocking import repays_rounding
from xpnn.backend.fusion import FusedMatmul, is_deep, product_of, readers_of
from xpnn.backend.operations import Gather, Matmul, Operation


def find_sole_reader(operations: list[Operation]) -> tuple[Gather, Matmul | FusedMatmul] | None:
    """The step's input and its only reader, if that is a product by tiles."""
    gather = operations[0]
    if not isinstance(gather, Gather) or gather.source.is_sparse:
        return None
    match readers_of(gather.out, operations):
        case [Matmul() | FusedMatmul() as reader]:
            product = product_of(reader)
        case _:
            return None
    is_fit = (
        gather.source.dtype == gather.out.dtype
        and [value for value in reader.reads if value.buffer is gather.out.buffer] == [gather.out]
        and product.a == gather.out
        and min(product.out.shape) > 1
        and not (is_deep(product) or repays_rounding(product))
    )
    return (gather, reader) if is_fit else None
