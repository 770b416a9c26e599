"""An `np.memmap` that may be larger than memory.

Reading single rows at random would fetch a page or more from disk for each. So the file is taken in
blocks of neighbouring rows: the blocks are shuffled, a window of them is read, and its rows are
shuffled together. A pass reads each byte once, and checks the values on the way.
"""

from __future__ import annotations  # or they would import numpy.random

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, as_real_array, to_host
from xpnn.data.feeds import Feed, Piece, Reader, split_rows
from xpnn.data.samples import relative_weights, require_rows, with_mean_one

LARGE_BYTES = 256 << 20
"""A smaller map is an array like any other. It is fixed, so that results suit every machine."""
BLOCK_BYTES = 64 << 10
WINDOW_BLOCKS = 512
_BLOCKS_BETWEEN_RELEASES = 16


def _map_behind(array: Any) -> np.memmap | None:
    """The map that it is, or is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def is_large_map(value: Any) -> bool:
    is_large = isinstance(value, np.ndarray) and value.nbytes > LARGE_BYTES
    return is_large and not np.ma.isMaskedArray(value) and _map_behind(value) is not None


class _Pages:
    """Tells the system which of an array's pages are wanted, if it lies in a file."""

    def __init__(self, array: np.ndarray) -> None:
        whole = _map_behind(array)
        self._array = array
        self._map: Any = whole.base if whole is not None and hasattr(mmap, "MADV_NORMAL") else None
        # Releasing the pages of a copy-on-write map would discard the user's edits.
        self._can_release = self._map is not None and getattr(whole, "mode", "c") != "c"
        if self._map is not None:
            self._offset = array.ctypes.data - np.frombuffer(self._map, np.uint8).ctypes.data

    def fetch(self, blocks: list[slice]) -> None:
        """Have the disk start on these rows, without waiting for it."""
        stride, *within = self._array.strides
        if self._map is None or not all(0 <= other <= stride for other in (1, *within)):
            return
        for block in blocks:
            start = self._offset + block.start * stride
            skipped = start % mmap.PAGESIZE
            length = skipped + (block.stop - block.start) * stride
            self._map.madvise(mmap.MADV_WILLNEED, start - skipped, length)

    def copy(self, blocks: list[slice], count: int) -> np.ndarray:
        """Pages are handed back to the system's cache as it goes, to keep the process small."""
        rows, start = np.empty((count, *self._array.shape[1:]), self._array.dtype), 0
        for number, block in enumerate(blocks, 1):
            stop = start + block.stop - block.start
            rows[start:stop], start = self._array[block], stop
            if self._can_release and (number % _BLOCKS_BETWEEN_RELEASES == 0 or stop == count):
                self._map.madvise(mmap.MADV_DONTNEED)
        return rows


@dataclass(frozen=True)
class MappedFeed(Feed):
    arrays: list[np.ndarray]
    """x, then y if there is one."""
    weights: Array | None
    reader: Reader
    block_rows: int
    starts: np.ndarray
    """The first row of each block that belongs to the set."""

    @classmethod
    def of(cls, x: Any, y: Any, sample_weight: Any, reader: Reader) -> MappedFeed:
        arrays = [as_real_array(x, "x")]
        require_rows(arrays[0], "x")
        if y is not None:
            arrays.append(to_host(as_real_array(y, "y")))
            require_rows(arrays[1], "y", len(x))
        weights = relative_weights(sample_weight, len(x))
        # Eight bytes a row go to its place in the shuffle.
        block_rows = max(1, BLOCK_BYTES // (8 + sum(array[:1].nbytes for array in arrays)))
        return cls(arrays, weights, reader, block_rows, np.arange(0, len(x), block_rows))

    def _stops(self, starts: np.ndarray) -> np.ndarray:
        return np.minimum(starts + self.block_rows, len(self.arrays[0]))

    def _windows(self, starts: np.ndarray, batch_size: int) -> Iterator[list[slice]]:
        """Even in size, so that none is poorly mixed, and all but the last of whole batches."""
        ends = np.cumsum(self._stops(starts) - starts)
        total = int(ends[-1])
        windows = math.ceil(len(starts) / WINDOW_BLOCKS)
        length = math.ceil(total / windows / batch_size) * batch_size
        for first in range(0, total, length):
            last = min(first + length, total)
            some = slice(np.searchsorted(ends, first, "right"), np.searchsorted(ends, last) + 1)
            stops = self._stops(starts[some])
            lows = np.maximum(starts[some], stops - (ends[some] - first))
            highs = stops - np.maximum(ends[some] - last, 0)
            yield list(map(slice, lows.tolist(), highs.tolist()))

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        files = [_Pages(array) for array in self.arrays]
        starts = self.starts if random is None else random.permutation(self.starts)
        windows = self._windows(starts, batch_size)
        coming = next(windows)
        for file in files:
            file.fetch(coming)
        while blocks := coming:
            rows = np.concatenate([np.arange(block.start, block.stop) for block in blocks])
            x, *y = (file.copy(blocks, len(rows)) for file in files)
            coming = next(windows, [])
            for file in files:  # the disk works while the network does
                file.fetch(coming)
            samples = self.reader.excerpt(x, y[0] if y else None, rows, "the memory-mapped data")
            if self.weights is not None:
                samples = replace(samples, weights=self.weights[rows])
            yield Piece(samples, samples.order(random), batch_size)

    def batches(self, batch_size: int) -> int:
        return math.ceil(int((self._stops(self.starts) - self.starts).sum()) / batch_size)

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        kept, held = split_rows(random.permutation(self.starts), fraction)
        return self._subset(kept), self._subset(held)

    def _subset(self, starts: np.ndarray) -> Feed:
        weights = self.weights
        if weights is not None:
            is_taken = np.isin(np.arange(0, len(weights), self.block_rows), starts)
            weights = with_mean_one(weights, is_taken.repeat(self.block_rows)[: len(weights)])
        return replace(self, starts=starts, weights=weights)
