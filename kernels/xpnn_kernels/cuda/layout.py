"""How a block's threads are laid over a product. Both the routine and its callers need this."""

from typing import NamedTuple

CELL = 4
"""A thread keeps up to CELL x CELL sums in registers, and takes CELL steps of depth at a time."""

MOST_SLICES = 32
# Shared memory has 32 banks. A spare element a slice, and 8 more, keep a warp's reads apart.
PLANE_PADDING = MOST_SLICES + 8


def bits_for(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()


class Cells(NamedTuple):
    height: int
    width: int
    across_bits: int
    slice_bits: int


def product_scratch(threads: int) -> int:
    """The elements of shared memory that a product needs."""
    return CELL * CELL * (threads + PLANE_PADDING)


def cells_for(rows: int, cols: int, depth: int, threads: int) -> Cells:
    """Cover the window with cells, and let the threads that are left over share the depth."""
    height, width = (min(1 << size.bit_length() - 1, CELL) for size in (rows, cols))
    thread_bits = bits_for(threads)
    across_bits = min(bits_for(-(-cols // width)), thread_bits)
    spare_bits = max(thread_bits - across_bits - bits_for(-(-rows // height)), 0)
    slice_bits = min(spare_bits, bits_for(-(-depth // CELL)), bits_for(MOST_SLICES))
    return Cells(height, width, across_bits, slice_bits)
