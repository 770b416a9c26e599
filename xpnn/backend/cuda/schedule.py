"""Packing stages into as few launches as their dependences allow.

Blocks cannot wait for each other, so a stage that reads another block's result needs a new launch.
One that reads only what its own block wrote needs just a barrier. A dense network's batch thus goes
forward, through the loss and back in one launch, a few rows to a block; and in a second, each block
finds one tile of a weight's gradient and applies the optimizer to it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from xpnn.backend.cuda.products import Gemm
from xpnn.backend.cuda.stages import (
    BLOCKS_TO_FILL,
    WARP,
    Access,
    Cut,
    Reach,
    Stage,
    Task,
    Tile,
    pointer,
)
from xpnn.backend.tensor import Buffer, Tensor
from xpnn_kernels.cuda.kernel import (
    MOST_PARAMETERS,
    Argument,
    Call,
    Job,
    Launch,
    Moving,
    Parameter,
    Pointer,
    launch_of,
)
from xpnn_kernels.cuda.layout import bits_for

MOST_STAGES = 24  # in one kernel, to bound the time that it takes to compile


@dataclass(eq=False)
class Repeat(Task):
    """A loop. Its body is queued for each of `times`, which is the step of the body's tensors."""

    body: list["Entry"]
    times: range


Entry: TypeAlias = Launch | Gemm | Repeat


def unnested(entries: Sequence[Entry]) -> list[Launch | Gemm]:
    """With each loop's body, once, in the loop's place."""
    return [one for e in entries for one in (unnested(e.body) if isinstance(e, Repeat) else [e])]


def parameters_of(entry: Entry) -> tuple[Parameter, ...]:
    if isinstance(entry, Repeat):
        return tuple(parameter for one in entry.body for parameter in parameters_of(one))
    if isinstance(entry, Gemm):
        return pointer(entry.a), pointer(entry.b), pointer(entry.out)
    return entry.arguments


@dataclass(eq=False)
class _Place:
    """A task's wave, and its chain: the stages of that wave that share its blocks."""

    task: Task
    number: int
    wave: int
    cut: Cut | None
    chain: list["_Place"]


class _Touch(NamedTuple):
    place: _Place
    access: Access
    extent: range

    def overlaps(self, extent: range) -> bool:
        return self.extent.start < extent.stop and extent.start < self.extent.stop


class _History:
    """The reads and writes of one buffer that a later task may have to wait for."""

    def __init__(self) -> None:
        self._reads: list[_Touch] = []
        self._writes: list[_Touch] = []

    def conflicts(self, access: Access) -> list[_Touch]:
        extent = access.tensor.extent
        touches = self._writes + self._reads if access.writes else self._writes
        return [touch for touch in touches if touch.overlaps(extent)]

    def add(self, place: _Place, access: Access) -> None:
        """A write stands in for all that it waited for, which keeps a long recurrence linear."""
        extent = access.tensor.extent
        if not access.writes:
            self._reads.append(_Touch(place, access, extent))
            return
        extents = [extent, *(t.extent for t in self.conflicts(access) if t.place is not place)]
        for touches in (self._reads, self._writes):
            touches[:] = [t for t in touches if t.place is place or not t.overlaps(extent)]
        whole = range(min(one.start for one in extents), max(one.stop for one in extents))
        self._writes.append(_Touch(place, access, whole))


def _bands(tensor: Tensor) -> tuple[int, int, int] | None:
    """Equal for two tensors if row i of one can meet no row of the other but row i."""
    stride, row = tensor.strides[0], tensor[:1].extent
    if min(tensor.strides) < 0 or stride == 0 or row.start // stride != row[-1] // stride:
        return None
    return stride, row.start // stride, tensor.step_stride


def _stays_in_block(stage: Stage, cut: Cut, own: Access, earlier: _Place, other: Access) -> bool:
    if earlier.cut is not cut or not isinstance(earlier.task, Stage):
        return False
    if cut is Cut.TILES:
        is_tiled = own.reach is other.reach is Reach.WINDOW
        return is_tiled and stage.shape == earlier.task.shape and own.tensor == other.tensor
    if stage.shape[0] != earlier.task.shape[0]:
        return False
    if stage.shape[0] == 1:  # there is only one block
        return True
    bands = _bands(own.tensor)
    is_banded = Reach.ALL not in (own.reach, other.reach) and bands is not None
    return is_banded and bands == _bands(other.tensor)


def _place(task: Task, number: int, history: dict[Buffer, _History]) -> _Place:
    """In the earliest wave that any of its cuts allows."""
    conflicts = [
        (own, earlier, other)
        for own in task.accesses
        for earlier, other, _ in history[own.tensor.buffer].conflicts(own)
    ]

    def first_wave(cut: Cut | None) -> int:
        waves = (
            earlier.wave
            if isinstance(task, Stage) and cut and _stays_in_block(task, cut, own, earlier, other)
            else earlier.wave + 1
            for own, earlier, other in conflicts
        )
        return max(waves, default=0)

    cut = min(task.cuts, key=first_wave) if isinstance(task, Stage) else None
    place = _Place(task, number, first_wave(cut), cut, [])
    chains = {
        id(earlier.chain): earlier.chain
        for _, earlier, _ in conflicts
        if earlier.wave == place.wave
    }
    linked = [member for chain in chains.values() for member in chain]
    chain = [*sorted(linked, key=lambda member: member.number), place]
    for member in chain:
        member.chain = chain
    return place


def _tile(stages: Sequence[Stage], cut: Cut, threads: int) -> Tile:
    rows, cols = stages[0].shape[0], max(stage.shape[1] for stage in stages)
    wishes = [wish for stage in stages if (wish := stage.cuts[cut]) is not None]
    if cut is Cut.TILES:
        return min(wishes, default=(4, threads))
    # Else enough rows for two elements a thread, and for no more than a few thousand blocks.
    enough = max(2 * threads // cols, rows // (16 * BLOCKS_TO_FILL), 1)
    return min((height for height, _ in wishes), default=1 << bits_for(enough)), cols


def _job(chain: Sequence[_Place], threads: int) -> Job:
    stages = [place.task for place in chain if isinstance(place.task, Stage)]
    assert chain[0].cut is not None
    tile = _tile(stages, chain[0].cut, threads)
    shape = stages[0].shape[0], max(stage.shape[1] for stage in stages)
    # A warp's width of lanes coalesces fully; more are used only where rows run out.
    most_lanes = min(max(WARP, threads >> bits_for(min(tile[0], shape[0]))), threads)
    calls = [
        Call(
            stage.routine,
            stage.shape[1],
            bits_for(min(stage.shape[1], tile[1], most_lanes)),
            stage.arguments(tile) if callable(stage.arguments) else stage.arguments,
            stage.scratch,
        )
        for stage in stages
    ]
    return Job(shape, tile, calls)


def _launches(jobs: list[Job], dtype: np.dtype, threads: int) -> Iterator[Launch]:
    """One for a whole wave, unless it is too large. A chain may go on in the next launch."""
    taken: list[Job] = []
    for job in jobs:
        for number, call in enumerate(job.calls):
            if number:
                grown = [*taken[:-1], job._replace(calls=[*taken[-1].calls, call])]
            else:
                grown = [*taken, job._replace(calls=[call])]
            stages = sum(len(one.calls) for one in grown)
            if (
                stages > MOST_STAGES
                or len(launch_of(grown, dtype, threads).arguments) > MOST_PARAMETERS
            ):
                yield launch_of(taken, dtype, threads)
                grown = [job._replace(calls=[call])]
            taken = grown
    if taken:
        yield launch_of(taken, dtype, threads)


def _places(tasks: Sequence[Task]) -> list[_Place]:
    history: dict[Buffer, _History] = defaultdict(_History)
    places = []
    for number, task in enumerate(tasks):
        places.append(place := _place(task, number, history))
        for access in task.accesses:
            history[access.tensor.buffer].add(place, access)
    return places


def _in_time(argument: Argument) -> Argument:
    """With each tensor's step left to the kernel's own loop."""
    match argument:
        case Pointer(target=Tensor(step_stride=stride) as tensor) if stride:
            return Moving(pointer(replace(tensor, step_stride=0)), stride)
        case tuple():
            return tuple(map(_in_time, argument))
    return argument


def as_one_launch(
    body: Sequence[Task], times: range, dtype: np.dtype, threads: int
) -> Launch | None:
    """A whole loop, if each block can take its own rows through all times with no other's help."""
    places = _places([*body, *body])  # the second turn shows what one time hands to the next
    if len(body) > MOST_STAGES or any(one.wave or one.cut is not Cut.ROWS for one in places):
        return None
    chains = [place.chain for place in places[: len(body)] if place is place.chain[0]]
    jobs = []
    for chain in chains:
        job = _job([place for place in chain if place.number < len(body)], threads)
        calls = [c._replace(arguments=tuple(map(_in_time, c.arguments))) for c in job.calls]
        jobs.append(job._replace(calls=calls, times=times))
    launch = launch_of(jobs, dtype, threads)
    return launch if len(launch.arguments) <= MOST_PARAMETERS else None


def schedule(tasks: Sequence[Task], dtype: np.dtype, threads: int) -> list[Entry]:
    """What to queue, in order, to the same effect as the tasks one after another."""
    waves: dict[int, list[_Place]] = defaultdict(list)
    for place in _places(tasks):
        waves[place.wave].append(place)

    entries: list[Entry] = []
    for _, places in sorted(waves.items()):
        entries += [place.task for place in places if isinstance(place.task, Gemm | Repeat)]
        chains = [place.chain for place in places if place.cut and place is place.chain[0]]
        entries += _launches([_job(chain, threads) for chain in chains], dtype, threads)
    return entries
