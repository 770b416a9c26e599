"""A feed as all the ranks see it. Its batches are the global ones, and each rank takes a part."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, is_sparse, to_host
from xpnn.data.feeds import ArrayFeed, Feed, Part, Piece, Relay
from xpnn.data.mapped import MappedFeed
from xpnn.data.streams import StreamFeed
from xpnn.distributed.job import job
from xpnn.distributed.reduction import Portion

_ROWS_COMPARED = 256

OTHER_DATA = (
    "the ranks hold different data. Seed whatever shuffles, splits or augments it, so that each "
    "has the same; or, if each has a part of its own, make the network with sharded=True"
)


def _digest(arrays: list[Array]) -> list[tuple[Shape, int]]:
    """Of their shapes, and of rows spread evenly through them."""
    digests = []
    for array in arrays:
        some = array[:: max(1, array.shape[0] // _ROWS_COMPARED)]
        values = some.data if is_sparse(some) else to_host(some)
        digests.append((array.shape, zlib.crc32(np.ascontiguousarray(values, np.float64).data)))
    return digests


def _even_portion(total: int) -> Portion:
    least, spare = divmod(total, job().size)
    rank = job().rank
    return Portion(rank * least + min(rank, spare), least + (rank < spare), total)


@dataclass(frozen=True)
class SharedFeed(Relay):
    shapes: set[Shape] = field(default_factory=set)
    """Of the samples that it has given for training."""

    def gathered(self, own: Part) -> list[Part]:
        return job().gather(own)


class ReplicatedFeed(SharedFeed):
    """Every rank holds all of the data, and takes its slice of each batch."""

    def outline(self) -> Any:
        """What every rank must have alike. A data set's items may differ by their transforms."""
        source = self.origin
        if isinstance(source, ArrayFeed):
            return _digest(source.samples.matrices)
        return _digest(source.arrays) if isinstance(source, MappedFeed) else source.batches(1)

    def _alike(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        """A stream can be compared only as it is read."""

        def compare(own: Any) -> None:
            if any(other != own for other in job().gather(own)):
                raise ValueError(OTHER_DATA)

        is_stream = isinstance(self.origin, StreamFeed)
        for piece in self.feed.pieces(batch_size, random):
            if is_stream:
                compare((piece.batch_size, _digest(piece.samples.matrices)))
            yield piece
        if is_stream:
            compare(None)

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        for piece in self._alike(batch_size, random):
            self.shapes.add(piece.samples.x_shape)
            yield piece._replace(samples=replace(piece.samples, portion_of=_even_portion))

    def own_pieces(self) -> Iterator[Piece]:
        for piece in self._alike(1, None):
            if (portion := _even_portion(len(piece.order))).size:
                yield piece._replace(order=piece.order[portion.rows])


@dataclass(frozen=True)
class ShardedFeed(SharedFeed):
    """Each rank holds rows of its own. A step takes a batch from each that has any left."""

    sizes: tuple[int, ...] = ()
    """The rows of each rank, unless they are streams."""

    def _shard_batch_sizes(self, batch_size: int) -> list[int]:
        """In proportion to the shards, so that they run out together."""
        steps = math.ceil(sum(self.sizes) / batch_size)
        return [math.ceil(size / steps) for size in self.sizes]

    def batches(self, batch_size: int) -> int | None:
        pairs = zip(self.sizes, self._shard_batch_sizes(batch_size), strict=True)
        return max((math.ceil(size / rows) for size, rows in pairs), default=None)

    def _runs(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        """This rank's pieces, each cut into batches of one size. The last comes on, empty."""
        if self.sizes:
            batch_size = self._shard_batch_sizes(batch_size)[job().rank]
        own_random = None if random is None else random.spawn(job().size)[job().rank]
        for samples, order, size in self.feed.pieces(batch_size, own_random):
            self.shapes.add(samples.x_shape)
            whole = len(order) - len(order) % size
            for rows in filter(len, (order[:whole], order[whole:])):
                yield Piece(samples, rows, min(size, len(rows)))
        while True:
            yield Piece(samples, order[:0], 0)

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        runs, rank = self._runs(batch_size, random), job().rank
        samples, order, size = next(runs)
        while True:
            own = size and len(order) // size, size, samples.x_shape, samples.leaves_out
            counts, sizes, shapes, leave_out = zip(*job().gather(own), strict=True)
            if not any(counts):
                return
            # The shape sets how many steps share a run, and the ranks must pause at the same ones.
            steps = min(filter(None, counts)) if len(set(shapes)) == 1 else 1
            portion = Portion(sum(sizes[:rank]), size, sum(sizes))
            batches = np.zeros((steps, portion.total), np.int64)
            if size:
                batches[:, portion.rows] = order[: steps * size].reshape(steps, size)
            shared = replace(samples, portion_of={portion.total: portion}.__getitem__)
            shared = replace(shared, leaves_out=any(leave_out))  # all count together, or none
            yield Piece(shared, batches.reshape(-1), portion.total)
            if not len(order := order[steps * size :]):
                samples, order, size = next(runs)

    def own_pieces(self) -> Iterator[Piece]:
        return self.feed.own_pieces()


def outline(feed: Feed | None, is_sharded: bool) -> Any:
    """What the other ranks need to know of this one's data."""
    if feed is None or (is_sharded and isinstance(feed.origin, StreamFeed)):
        return None
    return feed.batches(1) if is_sharded else ReplicatedFeed(feed).outline()


def shared(feed: Feed, outlines: tuple[Any, ...], is_sharded: bool) -> SharedFeed:
    if is_sharded:
        return ShardedFeed(feed, sizes=() if None in outlines else outlines)
    if any(other != outlines[0] for other in outlines):
        raise ValueError(OTHER_DATA)
    return ReplicatedFeed(feed)
