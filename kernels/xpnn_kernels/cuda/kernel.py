"""Stringing routines together into the source of one kernel.

A launch does several jobs side by side. A job cuts a matrix into tiles, one for each block, and the
block takes its tile through a chain of routines. Sizes are parameters. The source holds only their
rough magnitude and alignment, so networks of one structure and similar sizes share their kernels.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

ENTRY = "xpnn_kernel"
MOST_PARAMETERS = 480  # of 8 bytes each, in the 4 KiB that every card allows


@dataclass(frozen=True)
class Pointer:
    dtype: np.dtype
    target: Hashable
    """Whatever tells the caller which address to pass."""


@dataclass(frozen=True)
class Late:
    """An integer that the caller will supply."""

    name: Hashable


@dataclass(frozen=True)
class Fixed:
    """Written into the source, so that the compiler can unroll a loop or drop a branch."""

    value: int


@dataclass(frozen=True)
class Moving:
    """In a job that repeats, a pointer that is `stride` elements further on at each time."""

    start: Pointer
    stride: int


Parameter: TypeAlias = int | Pointer | Late
Argument: TypeAlias = "Parameter | Fixed | Moving | tuple[Argument, ...]"


class Call(NamedTuple):
    routine: str
    """As "module.function", or the source of one from `formulas`."""
    cols: int
    lane_bits: int
    arguments: tuple[Argument, ...]
    scratch: int = 0
    """The elements of shared memory that it needs."""


class Job(NamedTuple):
    shape: tuple[int, int]
    tile: tuple[int, int]
    calls: Sequence[Call]
    times: range | None = None
    """If given, each block goes through its calls for each of these."""

    @property
    def across(self) -> int:
        return -(-self.shape[1] // self.tile[1])

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self.tile[0]) * self.across


class Kernel(NamedTuple):
    text: str
    formulas: tuple[str, ...]
    parameters: tuple[np.dtype | None, ...]
    """A pointer's dtype, or None for an int64."""
    threads: int


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: tuple[Parameter, ...]


class _Writer:
    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.formulas: dict[str, str] = {}
        self._matrices: dict[Argument, str] = {}

    def text(self, argument: Argument) -> str:
        if isinstance(argument, Fixed):
            return repr(argument.value)
        if isinstance(argument, Moving):
            start, stride = self.text(argument.start), self.text(argument.stride)
            return f"pointers.advanced({start}, time * {stride})"
        if not isinstance(argument, tuple):
            self.parameters.append(argument)
            return f"p{len(self.parameters) - 1}"
        if argument in self._matrices:
            return self._matrices[argument]
        text = f"({self.listed(argument)},)"
        if isinstance(argument[0], Pointer | Moving):  # one that is used again is passed only once
            self._matrices[argument] = text
        return text

    def listed(self, arguments: Iterable[Argument]) -> str:
        return ", ".join(map(self.text, arguments))

    def job(self, job: Job, first_block: int, threads: int) -> list[str]:
        geometry = self.listed((job.across, job.shape[0], *job.tile))
        tile = f"blocks.tile(block - {self.text(first_block)}, {geometry})"
        head = f"top, bottom, left, right = {tile}"
        lines = []
        for number, call in enumerate(job.calls):
            name = call.routine
            if name.startswith("def "):
                name = self.formulas.setdefault(name, f"formula_{len(self.formulas)}")
            right = f"min(right, {self.text(call.cols)})"
            window = f"(top, bottom, left, {right}, {call.lane_bits}, {threads})"
            # The barrier also lets the block's threads see what the others wrote to global memory.
            lines += ["cuda.syncthreads()"] * (number > 0)
            lines.append(f"{name}({window}, shared, real, {self.listed(call.arguments)})")
        if job.times is None:
            return [head, *lines]
        ends = self.listed((job.times.start, job.times.stop))
        loop = f"for time in range({ends}, {job.times.step}):"
        return [head, loop, *(f"    {line}" for line in (*lines, "cuda.syncthreads()"))]


def launch_of(jobs: Sequence[Job], dtype: np.dtype, threads: int) -> Launch:
    """No job may touch what another writes."""
    writer, blocks = _Writer(), 0
    scratch = max(1, *(call.scratch for job in jobs for call in job.calls))
    lines = [
        f"real = {dtype}",
        f"shared = cuda.shared.array({scratch}, {dtype})",
        "block = cuda.blockIdx.x",
    ]
    for job in jobs:
        lines.append(f"{'elif' if blocks else 'if'} block < {writer.text(blocks + job.blocks)}:")
        lines += [f"    {line}" for line in writer.job(job, blocks, threads)]
        blocks += job.blocks
    names = ", ".join(f"p{number}" for number in range(len(writer.parameters)))
    text = "\n    ".join([f"def kernel({names}):", *lines]) + "\n"
    kinds = tuple(p.dtype if isinstance(p, Pointer) else None for p in writer.parameters)
    kernel = Kernel(text, tuple(writer.formulas), kinds, threads)
    return Launch(kernel, blocks, tuple(writer.parameters))
