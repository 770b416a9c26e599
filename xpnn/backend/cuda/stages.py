"""An operation as the scheduler sees it: a routine, and which memory each block of it touches."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, lies_on_gpu
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Argument, Fixed, Pointer

Tile: TypeAlias = tuple[int, int]

WARP = 32
BLOCKS_TO_FILL = 128
"""About how many multiprocessors a large card has."""
LEAST_ROUNDED_WORK = 1 << 24
"""In multiply-adds. Fewer take such a card less time in float32 than one more launch would."""


class Tuning(NamedTuple):
    """These are reasoned from published latencies and bandwidths, and have not been measured."""

    threads: int
    most_own_work: int = 1 << 25
    """A product of more multiply-adds goes to cuBLAS."""
    most_own_depth: int = 8192
    most_chained_weights: int = 1 << 18
    """A block that takes rows through a whole layer reads all of its weights."""
    rows_a_sum: int = 1024
    """Taller columns are summed in runs, and then the runs are."""
    first_sorted_run: int = 1024
    """So many tokens are sorted by comparing each with all, and then those runs are merged."""
    few_repeats: int = 16
    """A whole block sums the gradient of a token that comes more often."""


def tuning_for(dtype: np.dtype, precision: str = "full") -> Tuning:
    """As many threads as can have their product's sums in 48 KiB of shared memory.

    Only cuBLAS uses the tensor cores, so where they are allowed it repays its launch sooner.
    """
    tuning = Tuning(threads=2048 // dtype.itemsize)
    rounds = precision != "full" and dtype == np.float32
    return tuning._replace(most_own_work=LEAST_ROUNDED_WORK - 1) if rounds else tuning


class Cut(Enum):
    """How a matrix is shared out between blocks."""

    ROWS = auto()
    TILES = auto()


class Reach(Enum):
    """How much of a tensor one block touches."""

    WINDOW = auto()
    ROWS = auto()
    """The whole of its window's rows, which run along the first axis."""
    ALL = auto()


class Access(NamedTuple):
    tensor: Tensor
    reach: Reach
    writes: bool = False


@dataclass(eq=False)
class Task:
    """Something to put on the card's queue."""

    accesses: list[Access]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(access.tensor for access in self.accesses if not access.writes)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(access.tensor for access in self.accesses if access.writes)


@dataclass(eq=False)
class Stage(Task):
    routine: str
    shape: tuple[int, int]
    """Of the matrix whose windows the blocks take."""
    arguments: tuple[Argument, ...] | Callable[[Tile], tuple[Argument, ...]]
    cuts: dict[Cut, Tile | None]
    """Those that it allows, best first, each with its tile if that matters to it."""
    scratch: int = 0


def any_cut(shape: tuple[int, int], tuning: Tuning) -> dict[Cut, Tile | None]:
    """For work on single elements. A few very long rows would leave most of the card idle."""
    rows, cols = shape
    is_long = cols > 8 * tuning.threads and rows < 2 * BLOCKS_TO_FILL
    return dict.fromkeys([Cut.TILES] if is_long else [Cut.ROWS, Cut.TILES])


def address_of(array: Array) -> int:
    return array.data.ptr if lies_on_gpu(array) else array.ctypes.data


def pointer(tensor: Tensor) -> Pointer:
    return Pointer(tensor.dtype, tensor)


def matrix(tensor: Tensor) -> Argument:
    """Its last two axes, as a routine takes them. An axis of length one is broadcast."""
    (rows, cols), (row_stride, col_stride) = tensor.shape[-2:], tensor.strides[-2:]
    across = Fixed(0) if cols == 1 else Fixed(1) if col_stride == 1 else col_stride
    return pointer(tensor), row_stride if rows > 1 else 0, across
