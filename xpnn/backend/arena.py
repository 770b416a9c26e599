"""Memory for a step's temporaries."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.operations import Map
from xpnn.backend.tensor import Buffer, Tensor
from xpnn_kernels.cpu.program import address_of
from xpnn_kernels.cpu.records import CACHE_LINE

# Smaller ones stay in cache anyway, and sharing them could only add waits between threads.
_LEAST_REUSED_BYTES = 64 * 1024


class Work(Protocol):
    @property
    def reads(self) -> tuple[Tensor, ...]: ...

    @property
    def writes(self) -> tuple[Tensor, ...]: ...


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _can_replace(operation: Work, old: Buffer, new: Buffer) -> bool:
    """A formula reads each element before it writes that one, so it can work in place."""
    views = [value for value in operation.reads + operation.writes if value.buffer in (old, new)]
    return isinstance(operation, Map) and all(
        view.shape == operation.shape and view.size == old.size and view.is_contiguous
        for view in views
    )


def _homes(operations: Sequence[Work], reuses: bool) -> dict[Buffer, Buffer]:
    """For each temporary, the first one to use its memory.

    A new one takes over the smallest idle memory that holds it. Of those, the last to fall idle is
    the likeliest to be in cache.
    """
    last_use = {v.buffer: op for op in operations for v in op.reads + op.writes}
    homes: dict[Buffer, Buffer] = {}
    idle: dict[np.dtype, list[Buffer]] = defaultdict(list)

    def vacant(new: Buffer) -> Buffer:
        fitting = [home for home in reversed(idle[new.dtype]) if home.size >= new.size]
        if not fitting or _bytes(new) < _LEAST_REUSED_BYTES:
            return new
        idle[new.dtype].remove(home := min(fitting, key=_bytes))
        return home

    def ending(operation: Work, values: tuple[Tensor, ...]) -> list[Buffer]:
        buffers = dict.fromkeys(value.buffer for value in values)
        large = (b for b in buffers if reuses and b in homes and _bytes(b) >= _LEAST_REUSED_BYTES)
        return [buffer for buffer in large if last_use[buffer] is operation]

    for operation in operations:
        spent = ending(operation, operation.reads)
        for new in (value.buffer for value in operation.writes):
            if new.is_temporary and new not in homes:
                kind = new.size, new.dtype
                alike = (old for old in spent if (old.size, old.dtype) == kind)
                if old := next((old for old in alike if _can_replace(operation, old, new)), None):
                    spent.remove(old)
                    homes[new] = homes[old]
                else:
                    homes[new] = vacant(new)
        for buffer in dict.fromkeys(ending(operation, operation.writes) + spent):
            idle[buffer.dtype].append(homes[buffer])
    return homes


class Workspace:
    """Memory for the arenas of plans that never run at once, so that a new shape costs no more.

    Kernels know their arena by its address, so it cannot grow in place. It is replaced by one twice
    as large, and goes when its last plan does.
    """

    def __init__(self) -> None:
        self._memory: Callable[[], np.ndarray | None] = lambda: None

    def __call__(self, size: int) -> np.ndarray:
        memory = self._memory()
        if memory is None or memory.size < size + CACHE_LINE:
            room = size + CACHE_LINE if memory is None else max(size + CACHE_LINE, 2 * memory.size)
            self._memory = weakref.ref(memory := np.zeros(room, np.uint8))
        start = -address_of(memory) % CACHE_LINE
        return memory[start : start + size]


def allocate(
    operations: Sequence[Work], take: Callable[[int], Array], reuses: bool = False
) -> Array:
    """Give the temporaries their storage in one arena, each starting on a cache line.

    `take` gives so many bytes. With `reuses`, temporaries whose lives do not overlap may get the
    very same storage array.
    """
    homes = _homes(operations, reuses)
    buffers = dict.fromkeys(homes.values())
    starts = [0, *accumulate(size + -size % CACHE_LINE for size in map(_bytes, buffers))]
    arena = take(starts[-1])
    for buffer, start in zip(buffers, starts, strict=False):
        buffer.storage = arena[start : start + _bytes(buffer)].view(buffer.dtype)
    for buffer, home in homes.items():
        buffer.storage = home.storage
    return arena
