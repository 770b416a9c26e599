"""softmax(q kᵀ / √d) v and its gradients, in memory that is linear in the length.

Long sequences go a block of queries at a time, and a causal block never looks at later keys. Its
weights are computed again on the way back, so all blocks use the same memory. On the CPU a block
also takes its keys a tile at a time, so that the weights never leave the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, broadcast, restrided
from xpnn_kernels.formulas import arithmetic, sequences

_LONGEST_IN_ONE_BLOCK, _BLOCK_QUERIES, _TILE_KEYS = 256, 192, 192

Pick = Callable[[Value], Value]
"""From a stack with a row for each key to the rows of some keys."""


class _Block(NamedTuple):
    queries: slice
    tiles: int
    """How many whole tiles of the first keys all of its queries see."""
    keys: int
    """How many keys the last of them sees."""


class Attention:
    """Of stacks shaped (n, heads, length, width of a head), with any strides but along the last.

    Query i sees the keys up to i + `lead`, or all with None. `key_mask` is (n, length, 1).
    """

    def __init__(
        self, ops: Ops, stacks: Sequence[Value], lead: int | None, key_mask: Value | None = None
    ) -> None:
        self._ops, self._lead = ops, lead
        # Threads share out the first axis, so one sample puts its heads there.
        self._order = (1, 0, 2, 3) if stacks[0].shape[0] == 1 else (0, 1, 2, 3)
        self._queries, self._keys, self._values = map(self._ordered, stacks)
        (length, size), keys = self._queries.shape[2:], self._keys.shape[2]
        self._key_mask = None
        if key_mask is not None:
            by_head = self._ordered(key_mask.reshape(-1, 1, keys, 1))
            self._key_mask = broadcast(by_head, (*self._keys.shape[:3], 1))
        self._scale = ops.scalar(1 / math.sqrt(size))
        self._steps = ops.constant(np.arange(keys)).reshape(1, 1, keys, 1)
        each = length if length <= _LONGEST_IN_ONE_BLOCK else _BLOCK_QUERIES
        # The last block sees every key, and goes first so that the others fit in its memory.
        starts = reversed(range(0, length, each))
        self._blocks = [self._block(start, min(start + each, length)) for start in starts]

    def _ordered(self, stack: Value) -> Value:
        return stack.transpose(*self._order)

    def _block(self, start: int, stop: int) -> _Block:
        keys, lead = self._keys.shape[2], self._lead
        is_tiled = self._ops.lanes and self._queries.shape[2] > _LONGEST_IN_ONE_BLOCK
        tiles = (keys - 1 if lead is None else start + lead) // _TILE_KEYS if is_tiled else 0
        return _Block(slice(start, stop), tiles, keys if lead is None else stop + lead)

    def _picks(self, block: _Block) -> Iterator[Pick]:
        """The keys after the whole tiles, of which each query sees some; then those tiles."""
        yield lambda stack: stack[:, :, block.tiles * _TILE_KEYS : block.keys]
        for at in self._ops.loop(block.tiles) if block.tiles else ():
            yield lambda stack, at=at: at(_in_tiles(stack, block.tiles))  # type: ignore[misc]

    def _scores(self, block: _Block, pick: Pick) -> tuple[Value, Value]:
        """With the number of each key."""
        ops, queries = self._ops, self._queries[:, :, block.queries]
        scores = ops.batched_matmul(queries, _transposed(pick(self._keys)))
        if self._key_mask is not None:
            ones = broadcast(ops.constant(np.ones((queries.shape[2], 1))), (*queries.shape[:3], 1))
            counts = ops.batched_matmul(ones, _transposed(pick(self._key_mask)))
            scores = ops.map(sequences.mask_keys, scores, counts)
        return scores, pick(self._steps).reshape(1, -1)

    def _last_seen(self, block: _Block) -> Value:
        if self._lead is None:
            return self._ops.scalar(block.keys)
        steps = np.arange(block.queries.start, block.queries.stop) + self._lead
        return self._ops.constant(np.tile(steps, math.prod(self._keys.shape[:2]))[:, None])

    def forward(self, out: Value) -> None:
        ops, self._out, self._per_row = self._ops, out, []
        for block in self._blocks:
            limits, picks = (self._last_seen(block), self._scale), self._picks(block)
            scores = self._scores(block, pick := next(picks))
            self._weights, *sums = ops.map(sequences.attend, *scores, per_row=limits)
            self._per_row.append(per_row := (*limits, *sums))
            own = self._ordered(out)[:, :, block.queries]
            mixed = ops.empty(own.shape) if block.tiles else own
            ops.batched_matmul(self._weights, pick(self._values), mixed)
            for pick in picks:
                scores = self._scores(block, pick)
                *_, weights, kept = ops.map(
                    sequences.attend_further, *scores, per_row=per_row, out=sums
                )
                term = ops.batched_matmul(weights, pick(self._values))
                ops.map(sequences.add_to_share, term, mixed, per_row=[kept], out=[mixed])
            if block.tiles:
                ops.copy(mixed, own)

    def backward(self, error: Value, errors: Sequence[Value]) -> None:
        """Fill the `errors` of the queries, the keys and the values."""
        ops, is_whole = self._ops, len(self._blocks) == 1
        # Each query's weights times their errors add up to its output times that one's error.
        by_step = (stack.transpose(0, 2, 1, 3) for stack in (error, self._out))
        means = self._ordered(ops.map(sequences.row_dot, *by_step).transpose(0, 2, 1, 3))
        error, query_error, *wanted = map(self._ordered, (error, *errors))
        key_error, value_error = totals = [x if is_whole else ops.empty(x.shape) for x in wanted]
        for block, per_row in zip(self._blocks, self._per_row, strict=True):
            queries, own_error, own = (
                stack[:, :, block.queries] for stack in (self._queries, error, query_error)
            )
            factors = ops.contiguous(means[:, :, block.queries]), self._scale
            total = ops.empty(own.shape) if block.tiles else own
            is_first = block is self._blocks[0]
            for turn, pick in enumerate(self._picks(block)):
                weights = self._weights
                if not is_whole:
                    scores = self._scores(block, pick)
                    weights = ops.map(sequences.attend_again, *scores, per_row=per_row)
                self._add(_transposed(weights), own_error, pick(value_error), is_first)
                slopes = ops.batched_matmul(own_error, _transposed(pick(self._values)))
                slopes = ops.map(sequences.attend_backward, slopes, weights, per_row=factors)
                self._add(slopes, pick(self._keys), total, is_first=not turn)
                self._add(_transposed(slopes), queries, pick(key_error), is_first)
            if block.tiles:
                ops.copy(total, own)
        for total, out in zip(totals, wanted, strict=True):
            if total is not out:
                ops.copy(total, out)

    def _add(self, a: Value, b: Value, total: Value, is_first: bool) -> None:
        """Each matrix of a total with several terms is contiguous, and they are evenly spaced."""
        term = self._ops.batched_matmul(a, b, total if is_first else None)
        if not is_first:
            (samples, heads, rows, cols), strides = total.shape, total.strides
            total = restrided(total, (samples * heads, rows * cols), strides[1::2])
            self._ops.map(arithmetic.add, total, term.reshape(*total.shape), out=[total])


def _in_tiles(stack: Value, count: int) -> Value:
    """The second axis picks a tile of its rows."""
    (samples, heads, _, cols), (sample, head, row, col) = stack.shape, stack.strides
    shape = samples, count, heads, _TILE_KEYS, cols
    return restrided(stack, shape, (sample, _TILE_KEYS * row, head, row, col))


def _transposed(stack: Value) -> Value:
    return stack.transpose(0, 1, 3, 2)
