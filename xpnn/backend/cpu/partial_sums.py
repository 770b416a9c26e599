"""Sums whose terms are shared among threads, each of which adds up its own."""

from collections.abc import Callable, Iterator

from xpnn.backend.cpu.products import cell_task
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.operations import Map, Matmul, Operation, Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import Memory
from xpnn_kernels.cpu.records import CACHE_LINE

# How many elements of the operands must stay in their core for each partial sum that leaves it.
_SAVING = 4
_LEAST_WEIGHTS = 16384
_LEAST_SAMPLES = 32


def splits_by_depth(product: Product, is_trained: bool) -> bool:
    """Whether its partial sums are much less to pass between cores than its operands are.

    So it is for a few samples and many trained weights, and for the gradient of few weights.
    """
    if not isinstance(product, Matmul) or product.repeats_b or not product.out.is_contiguous:
        return False
    if is_trained:
        crossing = (
            product.b.size if product.b.is_contiguous and product.b.size >= _LEAST_WEIGHTS else 0
        )
    elif product.sums_rows or (not product.a.is_contiguous and product.a.T.is_contiguous):
        crossing = product.a.size + product.b.size if product.depth >= _LEAST_SAMPLES else 0
    else:
        return False
    return crossing >= _SAVING * product.out.size


def _memory_of(values: tuple[Tensor, ...]) -> set[int]:
    return {id(value.buffer.storage) for value in values}


class PartialSums:
    """They are added up only when one is needed, so that many share a wait."""

    def __init__(self, parts: int, memory: Memory) -> None:
        self._parts, self._memory = parts, memory
        self._totals: list[tuple[Matmul, Tensor]] = []
        self._epilogues: list[Map] = []
        self._read: set[int] = set()
        self._written: set[int] = set()

    def places(self, out: Tensor, count: int) -> list[Tensor]:
        """Somewhere to put each of `count` parts of `out`."""
        if count == 1:
            return [out]
        stride = out.size + -out.size % (CACHE_LINE // out.dtype.itemsize)
        sums = Tensor.of(self._memory.allocate(count * stride, out.dtype)).reshape(count, stride)
        ones = Tensor.of(self._memory.allocate(count, out.dtype)[None])
        ones.buffer.storage.fill(1)
        total = Matmul(ones, sums[:, : out.size], None, out.reshape(1, -1), sums_rows=True)
        self._totals.append((total, out))
        self._written |= _memory_of((out,))
        return [sums[part, : out.size].reshape(*out.shape) for part in range(count)]

    def pieces(self, terms: int, out: Tensor) -> list[tuple[int, slice, Tensor]]:
        """Each thread, its terms, and where it puts their sum."""
        slices = split(terms, self._parts)
        return list(zip(range(len(slices)), slices, self.places(out, len(slices)), strict=True))

    def then(self, epilogue: Map) -> None:
        self._epilogues.append(epilogue)
        self._read |= _memory_of(epilogue.reads)
        self._written |= _memory_of(epilogue.writes)

    def stand_before(self, op: Operation) -> bool:
        touched, written = _memory_of(op.reads + op.writes), _memory_of(op.writes)
        return bool(touched & self._written or written & self._read)

    def finish(self, tasks_of: Callable[[Map], list[Task]]) -> Iterator[list[Task]]:
        """Each thread adds up its own rows of a result, and goes on to their epilogue."""
        for total, out in self._totals:
            width = out.size // out.shape[0]
            spans = (
                slice(some.start * width, some.stop * width)
                for some in split(out.shape[0], self._parts)
            )
            yield [
                cell_task(total, part, slice(0, 1), span, self._memory)
                for part, span in enumerate(spans)
            ]
        yield from map(tasks_of, self._epilogues)
        for waiting in (self._totals, self._epilogues, self._read, self._written):
            waiting.clear()
