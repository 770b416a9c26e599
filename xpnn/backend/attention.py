"""softmax(q kᵀ / √d) v and its gradients, in memory that is linear in the length.

Long sequences go a block of queries at a time. A block's weights are computed again on the way
back, so all blocks can use the same memory, and a causal block never looks at later keys.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, broadcast
from xpnn_kernels.formulas import arithmetic, sequences

_LONGEST_IN_ONE_BLOCK, _BLOCK_QUERIES = 256, 96


class _Block(NamedTuple):
    queries: slice
    keys: int
    """How many of the first keys its queries can see."""


class Attention:
    """Of stacks shaped (n, heads, length, width of a head), with any strides but along the last.

    Query i sees the keys up to i + `lead`, or all with None. `key_mask` is (n, length, 1).
    """

    def __init__(
        self, ops: Ops, stacks: Sequence[Value], lead: int | None, key_mask: Value | None = None
    ) -> None:
        self._ops, self._lead = ops, lead
        self._order = (1, 0, 2, 3) if stacks[0].shape[0] < 2 else (0, 1, 2, 3)
        self._queries, self._keys, self._values = map(self._for_threads, stacks)
        (length, size), keys = self._queries.shape[2:], self._keys.shape[2]
        self._key_mask = None if key_mask is None else key_mask.reshape(-1, 1, 1, keys)
        self._scale, self._steps = ops.scalar(1 / math.sqrt(size)), ops.constant([np.arange(keys)])
        each = length if length <= _LONGEST_IN_ONE_BLOCK else _BLOCK_QUERIES
        spans = (slice(start, min(start + each, length)) for start in range(0, length, each))
        # The last block sees every key, and goes first so that the others fit in its memory.
        self._blocks = [
            _Block(span, keys if lead is None else min(span.stop + lead, keys)) for span in spans
        ][::-1]

    def _for_threads(self, stack: Value) -> Value:
        """Threads share out the first axis, so one sample puts its heads there."""
        return stack.transpose(*self._order)

    def _scores(self, block: _Block) -> tuple[Value, Value]:
        """With the number of each key."""
        ops, queries, seen = self._ops, self._queries[:, :, block.queries], slice(block.keys)
        scores = ops.batched_matmul(queries, _transposed(self._keys[:, :, seen]))
        if self._key_mask is not None:
            counts = broadcast(self._for_threads(self._key_mask)[:, :, :, seen], scores.shape)
            scores = ops.map(sequences.mask_keys, scores, counts)
        return scores, self._steps[:, seen]

    def _last_seen(self, block: _Block) -> Value:
        if self._lead is None:
            return self._ops.scalar(block.keys)
        steps = np.arange(block.queries.start, block.queries.stop) + self._lead
        return self._ops.constant(np.tile(steps, math.prod(self._keys.shape[:2]))[:, None])

    def forward(self, out: Value) -> None:
        ops, self._out, self._per_row = self._ops, out, []
        for block in self._blocks:
            per_row = self._last_seen(block), self._scale
            self._weights, *sums = ops.map(sequences.attend, *self._scores(block), per_row=per_row)
            self._per_row.append((*per_row, *sums))
            mixed = self._for_threads(out)[:, :, block.queries]
            ops.batched_matmul(self._weights, self._values[:, :, : block.keys], mixed)

    def backward(self, error: Value, errors: Sequence[Value]) -> None:
        """Fill the `errors` of the queries, the keys and the values."""
        ops, is_whole = self._ops, len(self._blocks) == 1
        # Each query's weights times their errors add up to its output times that one's error.
        by_step = (stack.transpose(0, 2, 1, 3) for stack in (error, self._out))
        means = self._for_threads(ops.map(sequences.row_dot, *by_step).transpose(0, 2, 1, 3))
        error, query_error, key_error, value_error = map(self._for_threads, (error, *errors))
        key_sum, value_sum = (_Sum(ops, out, is_whole) for out in (key_error, value_error))
        for block, per_row in zip(self._blocks, self._per_row, strict=True):
            weights = self._weights
            if not is_whole:
                weights = ops.map(sequences.attend_again, *self._scores(block), per_row=per_row)
            own_error, seen = error[:, :, block.queries], slice(block.keys)
            mean = ops.contiguous(means[:, :, block.queries])
            value_sum.add(_transposed(weights), own_error)
            weight_error = ops.batched_matmul(own_error, _transposed(self._values[:, :, seen]))
            score_error = ops.map(
                sequences.attend_backward, weight_error, weights, per_row=[mean, self._scale]
            )
            ops.batched_matmul(
                score_error, self._keys[:, :, seen], query_error[:, :, block.queries]
            )
            key_sum.add(_transposed(score_error), self._queries[:, :, block.queries])
        key_sum.finish()
        value_sum.finish()


class _Sum:
    """Of stacked products, which may have only the first rows of the first one."""

    def __init__(self, ops: Ops, out: Value, has_one_term: bool) -> None:
        self._ops, self._out = ops, out
        self._total = out if has_one_term else ops.empty(out.shape)
        self._is_begun = False

    def add(self, a: Value, b: Value) -> None:
        ops = self._ops
        if not self._is_begun:
            ops.batched_matmul(a, b, self._total)
            self._is_begun = True
            return
        items = math.prod(a.shape[:2])
        term = ops.batched_matmul(a, b).reshape(items, -1)
        total = self._total.reshape(items, -1)[:, : term.shape[1]]
        ops.map(arithmetic.add, total, term, out=[total])

    def finish(self) -> None:
        if self._total is not self._out:
            self._ops.copy(self._total, self._out)


def _transposed(stack: Value) -> Value:
    return stack.transpose(0, 1, 3, 2)
