"""A loop as one kernel call a thread. Each keeps to its own rows, so none waits for another."""

from xpnn.backend.cpu.maps import map_share
from xpnn.backend.cpu.products import cell_share, stack_share
from xpnn.backend.cpu.work import Share, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.loop import Loop
from xpnn.backend.operations import BatchedMatmul, Map, Operation, Product
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import LOOP


def _body_share(op: Operation, part: int, rows: slice, count: int, memory: Memory) -> Share:
    """For some of the `count` rows. Beside a stack, a formula has several for each of them."""
    if isinstance(op, Map):
        each = op.shape[0] // count
        own = slice(each * rows.start, each * rows.stop)
        return map_share(op, part, own, slice(0, op.shape[1]), memory)
    assert isinstance(op, Product | FusedMatmul)
    if isinstance(product_of(op), BatchedMatmul):
        return stack_share(op, part, rows, memory)
    return cell_share(op, part, rows, slice(0, op.writes[0].shape[1]), memory)


def _share(loop: Loop, part: int, rows: slice, memory: Memory) -> Share:
    def calls() -> list[Share]:
        return [_body_share(op, part, rows, _row_count(loop), memory) for op in loop.body]

    # The first calls that are made for a product pack its weights, and later ones find them packed.
    first = calls()
    products = (product_of(op) for op in loop.body if not isinstance(op, Map))  # type: ignore[arg-type]
    later = calls() if any(product.repeats_b for product in products) else first
    record = memory.record(
        LOOP,
        count=loop.count,
        is_reversed=loop.is_reversed,
        first_calls=memory.calls([share.call for share in first]),
        later_calls=memory.calls([share.call for share in later]),
    )
    reads = [loop.over_time(tensor) for share in first for tensor in share.reads]
    writes = [loop.over_time(tensor) for share in first for tensor in share.writes]
    return Share(part, Call(kernel("loop", "loop"), record), reads, writes)


def _row_count(loop: Loop) -> int:
    return loop.body[0].writes[0].shape[0]


def loop_shares(loop: Loop, parts: int, memory: Memory) -> list[Share]:
    slices = split(_row_count(loop), parts)
    return [_share(loop, part, rows, memory) for part, rows in enumerate(slices)]
