"""A loop as one kernel call a thread. Each keeps to its own rows, so none waits for another."""

from xpnn.backend.cpu.maps import map_task
from xpnn.backend.cpu.products import cell_task, stack_task
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.loop import Loop
from xpnn.backend.operations import BatchedMatmul, Map, Operation, Product
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import LOOP


def _body_task(op: Operation, part: int, rows: slice, count: int, memory: Memory) -> Task:
    """For some of the `count` rows. Beside a stack, a formula has several for each of them."""
    if isinstance(op, Map):
        each = op.shape[0] // count
        own = slice(each * rows.start, each * rows.stop)
        return map_task(op, part, own, slice(0, op.shape[1]), memory)
    assert isinstance(op, Product | FusedMatmul)
    if isinstance(product_of(op), BatchedMatmul):
        return stack_task(op, part, rows, memory)
    return cell_task(op, part, rows, slice(0, op.writes[0].shape[1]), memory)


def _task(loop: Loop, part: int, rows: slice, memory: Memory) -> Task:
    def calls() -> list[Task]:
        return [_body_task(op, part, rows, _row_count(loop), memory) for op in loop.body]

    # The first calls that are made for a product pack its weights, and later ones find them packed.
    first = calls()
    products = (product_of(op) for op in loop.body if not isinstance(op, Map))  # type: ignore[arg-type]
    later = calls() if any(product.repeats_b for product in products) else first
    record = memory.record(
        LOOP,
        count=loop.count,
        is_reversed=loop.is_reversed,
        first_calls=memory.calls([task.call for task in first]),
        later_calls=memory.calls([task.call for task in later]),
    )
    reads = [loop.over_time(tensor) for task in first for tensor in task.reads]
    writes = [loop.over_time(tensor) for task in first for tensor in task.writes]
    return Task(part, Call(kernel("loop", "loop"), record), reads, writes)


def _row_count(loop: Loop) -> int:
    return loop.body[0].writes[0].shape[0]


def loop_tasks(loop: Loop, parts: int, memory: Memory) -> list[Task]:
    slices = split(_row_count(loop), parts)
    return [_task(loop, part, rows, memory) for part, rows in enumerate(slices)]
