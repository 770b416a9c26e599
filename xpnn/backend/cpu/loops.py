"""A loop as one kernel call a thread. Each keeps to its own rows, so none waits for another."""

from xpnn.backend.cpu.maps import map_share
from xpnn.backend.cpu.products import cell_share
from xpnn.backend.cpu.work import Share, split
from xpnn.backend.fusion import FusedMatmul
from xpnn.backend.loop import Loop
from xpnn.backend.operations import Map, Matmul, Operation
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import LOOP


def _body_share(op: Operation, part: int, rows: slice, memory: Memory) -> Share:
    if isinstance(op, Map):
        return map_share(op, part, rows, slice(0, op.shape[1]), memory)
    assert isinstance(op, Matmul | FusedMatmul)
    return cell_share(op, part, rows, slice(0, op.writes[0].shape[1]), memory)


def _share(loop: Loop, part: int, rows: slice, memory: Memory) -> Share:
    # The first calls that are made for a product pack its weights, and later ones find them packed.
    first, later = ([_body_share(op, part, rows, memory) for op in loop.body] for _ in range(2))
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


def loop_shares(loop: Loop, parts: int, memory: Memory) -> list[Share]:
    slices = split(loop.body[0].writes[0].shape[0], parts)
    return [_share(loop, part, rows, memory) for part, rows in enumerate(slices)]
