"""How a block's threads are laid over a product. Both the routine and its callers need this."""

from typing import NamedTuple

CELL = 4
"""A thread keeps up to CELL x CELL sums in registers: 16 multiply-adds for every 8 loads."""

MOST_SLICES = 32


def bits_for(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()


def product_scratch(threads: int) -> int:
    """The elements of shared memory that a product needs."""
    return CELL * CELL * (threads + MOST_SLICES)


class Cells(NamedTuple):
    height: int
    across_bits: int
    slice_bits: int


def cells_for(rows: int, cols: int, depth: int, threads: int) -> Cells:
    """Cover the window with cells, and let the threads that are left over share the depth."""
    height = min(1 << bits_for(rows), CELL)
    thread_bits = bits_for(threads)
    across_bits = min(bits_for(-(-cols // CELL)), thread_bits)
    spare_bits = max(thread_bits - across_bits - bits_for(-(-rows // height)), 0)
    return Cells(height, across_bits, min(spare_bits, bits_for(depth), bits_for(MOST_SLICES)))
