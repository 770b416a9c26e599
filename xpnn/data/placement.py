"""Bringing a feed's rows to the device that a network is on."""

from __future__ import annotations  # or they would import numpy.random

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from xpnn.backend.arrays import Array, is_sparse, lies_on_gpu, to_device, to_host
from xpnn.data.feeds import ArrayFeed, Feed, Piece, Relay
from xpnn.data.samples import Samples

if TYPE_CHECKING:
    from xpnn.backend.cuda.transfer import Conveyor

CHUNK_BYTES = 64 << 20


def placed(feed: Feed, device: str, dtype: np.dtype, is_reused: bool) -> Feed:
    """Arrays are copied whole to a GPU if they are small, or will be reused and fit there."""
    if not isinstance(feed, ArrayFeed):
        return _HostFeed(feed) if device == "cpu" else StreamedFeed(feed, dtype)
    samples = feed.samples
    if device == "cpu":
        return ArrayFeed(samples.with_matrices(to_host)) if samples.touches_gpu else feed

    from xpnn.backend.cuda import transfer

    on_host = [matrix for matrix in samples.matrices if not lies_on_gpu(matrix)]
    size = samples.x.shape[0] * transfer.row_bytes(on_host, dtype)
    # Half of what is free is left for the steps' own memory.
    fits = size <= CHUNK_BYTES or (is_reused and size <= transfer.free_bytes() // 2)
    if not lies_on_gpu(samples.x) and (is_sparse(samples.x) or not fits):
        return StreamedFeed(ArrayFeed(samples.with_matrices(to_host)), dtype)
    return ArrayFeed(samples.with_matrices(partial(_whole, device=device, dtype=dtype)))


def _whole(matrix: Array, device: str, dtype: np.dtype) -> Array:
    from xpnn.backend.cuda import transfer

    if lies_on_gpu(matrix):
        return to_device(matrix, device)
    return transfer.upload(matrix, dtype, CHUNK_BYTES)


class _HostFeed(Relay):
    """A loader's batches may lie on a GPU."""

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        for piece in self.feed.pieces(batch_size, random):
            samples = piece.samples
            yield (
                piece._replace(samples=samples.with_matrices(to_host))
                if samples.touches_gpu
                else piece
            )


@dataclass(frozen=True)
class StreamedFeed(Relay):
    """Rows from the host, a chunk at a time. A piece holds good until the next is asked for."""

    dtype: np.dtype

    @cached_property
    def _conveyor(self) -> Conveyor:
        from xpnn.backend.cuda.transfer import Conveyor

        return Conveyor(self.dtype)

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        from xpnn.backend.cuda.transfer import row_bytes

        for samples, order, size in self.feed.pieces(batch_size, random):
            length = size * math.ceil(CHUNK_BYTES / row_bytes(samples.matrices, self.dtype) / size)
            for start in range(0, len(order), length):
                rows = order[start : start + length]
                with self._conveyor.carrying(samples.matrices, rows) as matrices:
                    yield Piece(_holding(samples, matrices), np.arange(len(rows)), size)


def _holding(samples: Samples, matrices: list[Array]) -> Samples:
    remaining = iter(matrices)
    return replace(samples.with_matrices(lambda _: next(remaining)), rows=None)
