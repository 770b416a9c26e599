"""Places in one arena for a step's temporaries, which share memory if their lives do not meet.

A life is counted in launches, once they are scheduled. Blocks of one launch run in any order, so
nothing is shared within it; and the sharing cannot cost a launch.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from xpnn.backend.cuda.schedule import Entry, parameters_of
from xpnn.backend.operations import Operation
from xpnn.backend.tensor import Buffer, Tensor
from xpnn_kernels.cuda.kernel import Pointer

_ALIGNMENT = 256  # what cuBLAS wants for its fastest kernels


def _touched(entry: Entry | Operation) -> Iterable[Tensor]:
    if isinstance(entry, Operation):
        return entry.reads + entry.writes
    targets = (one.target for one in parameters_of(entry) if isinstance(one, Pointer))
    return (target for target in targets if isinstance(target, Tensor))


def _room(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for other_start, other_end in taken:
        if other_start - start >= size:
            break
        start = other_end
    return start


def lay_out(entries: Sequence[Entry | Operation]) -> tuple[dict[Buffer, int], int]:
    """The byte at which each temporary starts, and the bytes in all."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, entry in enumerate(entries):
        for buffer in (tensor.buffer for tensor in _touched(entry) if tensor.buffer.is_temporary):
            lives[buffer] = lives.get(buffer, (time,))[0], time
    born, spent = defaultdict(list), defaultdict(list)
    for buffer in sorted(lives, key=_room, reverse=True):
        born[lives[buffer][0]].append(buffer)
        spent[lives[buffer][1]].append(buffer)

    starts: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    for time in range(len(entries)):
        for buffer in born[time]:
            start = starts[buffer] = _first_gap(taken, _room(buffer))
            bisect.insort(taken, (start, start + _room(buffer)))
        for buffer in spent[time]:
            taken.remove((starts[buffer], starts[buffer] + _room(buffer)))
    return starts, max((start + _room(buffer) for buffer, start in starts.items()), default=0)
