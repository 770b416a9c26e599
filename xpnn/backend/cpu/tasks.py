"""A task is one thread's part of an operation. Tasks are ordered into phases."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import Call


class Task(NamedTuple):
    part: int
    call: Call
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]


class _Touch(NamedTuple):
    part: int
    extent: range
    writes: bool

    def joined(self, other: "_Touch") -> "_Touch":
        start = min(self.extent.start, other.extent.start)
        return self._replace(extent=range(start, max(self.extent.stop, other.extent.stop)))

    def races(self, other: "_Touch") -> bool:
        return (
            self.part != other.part
            and (self.writes or other.writes)
            and self.extent.start < other.extent.stop
            and other.extent.start < self.extent.stop
        )


def split(count: int, parts: int, unit: int = 1) -> list[slice]:
    """At most `parts` even slices, none empty, cut at multiples of `unit`."""
    units = -(-count // unit)
    parts = min(parts, units)
    cuts = [min(units * part // parts * unit, count) for part in range(parts + 1)]
    return [slice(cuts[part], cuts[part + 1]) for part in range(parts)]


def into_phases(operations: Iterable[list[Task]], parts: int) -> list[list[list[Call]]]:
    """Start a new phase only where a thread needs memory that another has touched in this one.

    A thread that keeps to its own rows of the batch goes from the gather to the last gradient with
    no wait at all.
    """
    phases: list[list[list[Call]]] = []
    touched: dict[int, dict[tuple[int, bool], _Touch]] = defaultdict(dict)
    for tasks in operations:
        touches = [
            (id(tensor.buffer.storage), _Touch(task.part, tensor.extent, writes))
            for task in tasks
            for tensors, writes in ((task.reads, False), (task.writes, True))
            for tensor in tensors
            if parts > 1
        ]
        if not phases or any(
            new.races(old) for buffer, new in touches for old in touched[buffer].values()
        ):
            phases.append([[] for _ in range(parts)])
            touched.clear()
        for buffer, touch in touches:
            key = touch.part, touch.writes
            touched[buffer][key] = touch.joined(touched[buffer].get(key, touch))
        for task in tasks:
            phases[-1][task.part].append(task.call)
    return phases
