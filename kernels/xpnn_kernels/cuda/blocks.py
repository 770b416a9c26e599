"""How the threads of a block share out a window, and combine what they find.

Every routine begins `routine(window, shared, real, ...)`:

- `window` is (top, bottom, left, right, lane_bits, threads). 2**lane_bits neighbouring threads take
  neighbouring columns of one row, so that their loads coalesce. The last two are constants in a
  kernel's source, so that its loops need no divisions.
- `shared` is the block's scratch memory. A barrier comes before and after each routine.
- `real` is the network's scalar type.

A matrix is (pointer, row stride, column stride), in elements. Every integer is an int64.
"""

from typing import Any, TypeAlias

from numpy import int64, uint32

from xpnn_kernels.cuda.compiler import cuda, routine

Window: TypeAlias = tuple[int, int, int, int, int, int]
Matrix: TypeAlias = tuple[Any, int, int]


@routine
def divided(index: int, size: int) -> tuple[Any, Any]:
    """`divmod`, for numbers that fit in 32 bits, which a GPU divides far sooner."""
    quotient = int64(uint32(index) // uint32(size))
    return quotient, index - quotient * size


@routine
def tile(number: int, across: int, rows: int, height: int, width: int) -> tuple[int, int, int, int]:
    """The top, bottom, left and right of one tile of a matrix that has `across` of them a row."""
    down, along = divided(number, across)
    return down * height, min((down + 1) * height, rows), along * width, (along + 1) * width


@routine
def within(window: Window, top: int, bottom: int) -> Window:
    """The same columns of other rows."""
    return top, bottom, window[2], window[3], window[4], window[5]


@routine
def lane(window: Window) -> int:
    return cuda.threadIdx.x & ((1 << window[4]) - 1)


@routine
def group(window: Window) -> int:
    """Which of the block's rows of lanes this thread is in."""
    return cuda.threadIdx.x >> window[4]


@routine
def groups(window: Window) -> int:
    return window[5] >> window[4]


@routine
def own_rows(window: Window) -> range:
    return range(window[0] + group(window), window[1], groups(window))


@routine
def own_cols(window: Window) -> range:
    return range(window[2] + lane(window), window[3], 1 << window[4])


@routine
def load(matrix: Matrix, row: int, col: int) -> Any:
    return matrix[0][row * matrix[1] + col * matrix[2]]


@routine
def store(matrix: Matrix, row: int, col: int, value: Any) -> None:
    matrix[0][row * matrix[1] + col * matrix[2]] = value


@routine
def maximum(a: Any, b: Any) -> Any:
    """A NaN on either side comes through, as in NumPy, so that divergence is seen."""
    return b if (a < b) | (b != b) else a


@routine
def minimum(a: Any, b: Any) -> Any:
    return b if (a > b) | (b != b) else a


@routine
def add(real: Any, total: Any, excess: Any, term: Any) -> tuple[Any, Any]:
    """A step of Kahan's sum: returns the total, and the excess that rounding has put in it.

    Its error does not grow with its length, and it needs no float64, at which most cards are slow.
    An infinite total stays so.
    """
    term -= excess
    after = total + term
    return after, (after - total) - term if after - after == real(0) else real(0)


@routine
def _combined(shared: Any, value: Any, place: int, count: int, gap: int, takes_max: bool) -> Any:
    """Of `count` threads, `gap` apart, of which this is number `place`. All get the result.

    The tree has a fixed shape, so the same input always gives the same bits.
    """
    thread = cuda.threadIdx.x
    shared[thread] = value
    cuda.syncthreads()
    half = count >> 1
    while half > 0:
        if place < half:
            other = shared[thread + half * gap]
            shared[thread] = maximum(shared[thread], other) if takes_max else shared[thread] + other
        cuda.syncthreads()
        half >>= 1
    result = shared[thread - place * gap]
    cuda.syncthreads()
    return result


@routine
def along_row(window: Window, shared: Any, value: Any, takes_max: bool) -> Any:
    """The sum or the largest of the lanes' values. Every thread of the block must call it."""
    return _combined(shared, value, lane(window), 1 << window[4], 1, takes_max)


@routine
def down_column(window: Window, shared: Any, value: Any) -> Any:
    """The sum of the groups' values. Every thread of the block must call it."""
    return _combined(shared, value, group(window), groups(window), 1 << window[4], False)
