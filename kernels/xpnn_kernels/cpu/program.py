"""A list of kernel calls, laid out in memory for the compiled loop to replay."""

import contextlib
import ctypes
import math
import os
import threading
import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from xpnn_kernels.cpu.autotuning import Autotuner
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.records import CACHE_LINE, CALL, JOB, MAILBOX, PROGRESS

MAX_PARTS = 256

# ctypes releases the GIL for the length of the call.
c_function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return aligned(np.zeros, shape, dtype)


def aligned(make: Any, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array from `np.zeros` or `np.empty` that shares no cache line with any other."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    raw = make(size + 2 * CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


class Call(NamedTuple):
    kernel: int
    record: int


class Memory:
    """Keeps alive the records and scratch space that kernels know only by address."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._scratch: dict[tuple[int, str], np.ndarray] = {}
        self._kept: dict[Hashable, int] = {}
        self._tables: dict[bytes, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays) + sum(map(len, self._tables))

    def allocate(self, count: int, dtype: DTypeLike) -> np.ndarray:
        self._arrays.append(aligned_zeros(count, dtype))
        return self._arrays[-1]

    def scratch(self, part: int, use: str, size: int) -> int:
        return address_of(self.scratch_array(part, use, size))

    def totals(self, part: int, count: int) -> int:
        """Scratch memory for the float64 totals of long sums."""
        return self.scratch(part, "totals", 8 * count)

    def scratch_array(self, part: int, use: str, size: int) -> np.ndarray:
        """Bytes that one part's calls share, since reused memory is still in cache."""
        held = self._scratch.get((part, use))
        if held is None or held.size < size:
            held = self._scratch[part, use] = self.allocate(size, np.uint8)
        return held[:size]

    def kept(self, key: Hashable, size: int) -> tuple[int, bool]:
        """Bytes for this key alone, and whether an earlier call has already had them."""
        is_known = key in self._kept
        if not is_known:
            self._kept[key] = address_of(self.allocate(size, np.uint8))
        return self._kept[key], is_known

    def table(self, values: np.ndarray) -> int:
        """The address of a copy, as int64. Equal tables are stored once."""
        content = np.ascontiguousarray(values, np.int64).tobytes()
        if content not in self._tables:
            self._tables[content] = address_of(np.frombuffer(content, np.int64))
        return self._tables[content]

    def calls(self, calls: Sequence[Call]) -> int:
        """The address of a list of them, which ends with a null kernel."""
        table = self.allocate(len(calls) + 1, CALL)
        table[:-1] = [tuple(call) for call in calls]
        return address_of(table)

    def record(self, layout: np.dtype, **fields: Any) -> int:
        record = self.allocate(1, layout)
        for name, value in fields.items():
            record[name] = value
        return address_of(record)


_mailboxes = aligned_zeros(MAX_PARTS, MAILBOX)
_has_thread = _mailboxes["has_thread"]

if hasattr(os, "register_at_fork"):  # a child has none of its parent's helpers
    os.register_at_fork(after_in_child=lambda: _mailboxes.view(np.uint8).fill(0))


def _span(first: int, steps: int) -> int:
    return first << 32 | first + steps - 1


class Program:
    """`phases[phase][part]` lists calls to make in order. A phase's parts may run at once."""

    def __init__(
        self,
        phases: Sequence[Sequence[Sequence[Call]]],
        memory: Memory,
        starts_together: bool = True,
    ) -> None:
        self.parts = len(phases[0])
        self._memory = memory
        schedule = memory.allocate(len(phases) * self.parts, np.int64)
        for index, calls in enumerate(calls for phase in phases for calls in phase):
            schedule[index] = memory.calls(calls)
        job = {"phases": len(phases), "parts": self.parts, "schedule": address_of(schedule)}
        progress = address_of(memory.allocate(self.parts, PROGRESS))
        self._job = memory.record(JOB, **job)
        self._team_job = memory.record(
            JOB, **job, progress=progress, mailboxes=address_of(_mailboxes)
        )
        self._autotuner = Autotuner(starts_together)
        self._lead = c_function(kernel("replay", "lead"))
        self._serve = c_function(kernel("replay", "serve"))
        # With its arguments ready made, a call costs a third as much.
        once = ctypes.CFUNCTYPE(None)(kernel("replay", "lead"))
        self.run_once = partial(once, ctypes.c_void_p(self._job), None)

    def run(self, steps: int, first: int = 0) -> None:
        if self.parts == 1 or (steps == 1 and self._autotuner.is_brief):
            self._lead(self._job, _span(first, steps))
            return
        while steps:
            together, count = self._autotuner.together, self._autotuner.cut(steps)
            if together:
                self._start_helpers()
            start, cpu_start = time.perf_counter(), time.thread_time()
            self._lead(self._team_job if together else self._job, _span(first, count))
            self._autotuner.note(count, time.perf_counter() - start, time.thread_time() - cpu_start)
            first, steps = first + count, steps - count

    def _start_helpers(self) -> None:
        for part in range(1, self.parts):
            if not _has_thread[part]:
                mailbox = address_of(_mailboxes[part:])
                with contextlib.suppress(RuntimeError):  # no thread to be had: its part gets done
                    threading.Thread(
                        target=self._serve, args=(mailbox, part), name="xpnn", daemon=True
                    ).start()
