"""Attention, to a sequence's own steps or to another's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, as_float_array, beside, get_array_module
from xpnn.backend.attention import Attention
from xpnn.backend.carried import NEEDS_ALL_STEPS
from xpnn.backend.ops import Immediate, Ops
from xpnn.backend.padded import derived, has_lost_mask, remember_mask, remembered_mask
from xpnn.backend.views import Value
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.dense import affine
from xpnn.layers.embedding import require_sequences
from xpnn.layers.masking import checked_mask, finite_at_padding, require_mask_shape
from xpnn.parameter import Parameter
from xpnn.tracing.tape import active, current, user_site


def _by_head(sequences: Value, heads: int, groups: int) -> list[Value]:
    """View (n, length, groups * width) as `groups` stacks of (n, heads, length, width / heads)."""
    parts = sequences.reshape(*sequences.shape[:2], groups, heads, -1).transpose(2, 0, 3, 1, 4)
    return [parts[group] for group in range(groups)]


class MultiHeadAttention(FusedLayer):
    """softmax(q kᵀ / √d) v in each of `heads` heads, between two dense layers.

    The columns of `qkv_weights`, (width, 3 width), make the queries, keys and values in that order;
    `out_weights` mixes the heads. If `causal`, a step sees only itself and those before it.

    In a layer of your own, `attention(x, context)` takes the keys and values from `context`.
    """

    takes_sequences = mixes_steps = True

    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        self.width, self.heads = whole_number("width", width), whole_number("heads", heads)
        self.causal = bool(causal)
        if self.width % self.heads:
            raise ValueError(f"{self!r}: {heads} heads do not divide a width of {width}")
        spread = math.sqrt(0.5 / self.width)
        self._parameters.update(
            qkv_weights=Parameter((self.width, 3 * self.width), spread),
            qkv_bias=Parameter((3 * self.width,)),
            out_weights=Parameter((self.width, self.width), spread),
            out_bias=Parameter((self.width,)),
        )

    def fixed_settings(self) -> tuple[object, ...]:
        return self.width, self.heads, self.causal

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        own, heads = self._parameters, self.heads
        require_sequences(x, own["out_bias"].shape[0])
        qkv, qkv_backward = affine(ops, x, own["qkv_weights"], own["qkv_bias"])
        stacks, key_mask, lead = _by_head(qkv, heads, 3), ops.mask, 0 if self.causal else None
        if ops.carried is not None:
            if not self.causal:
                raise ValueError(NEEDS_ALL_STEPS)
            counts = ops.constant(np.ones((*x.shape[:2], 1))) if key_mask is None else key_mask
            stacks[1:] = _by_head(ops.carried.history(qkv[:, :, self.width :]), heads, 2)
            key_mask, lead = ops.carried.history(counts), ops.carried.room
        attention, mixed = Attention(ops, stacks, lead, key_mask), ops.empty(x.shape)
        attention.forward(*_by_head(mixed, heads, 1))
        y, out_backward = affine(ops, mixed, own["out_weights"], own["out_bias"])

        def backward(error: Value) -> Value:
            (mixed_error,) = _by_head(out_backward(error), heads, 1)
            # The steps of earlier calls come first, and their errors go no further.
            qkv_error = ops.empty((x.shape[0], stacks[1].shape[2], qkv.shape[2]))
            query_error, *others = _by_head(qkv_error, heads, 3)
            attention.backward(mixed_error, [query_error[:, :, lead or 0 :], *others])
            return qkv_backward(ops.contiguous(qkv_error[:, lead or 0 :]))

        return y, backward

    def forward(self, x: Array, context: Array | None = None, mask: Array | None = None) -> Array:
        """`mask` is (n, length), and true where a step of the context counts, or with none of x."""
        if context is None:
            return super().forward(x, mask=mask)
        if active.get() is not None:
            return self._attend_in_trace(x, context, mask)
        own_mask, is_lost = remembered_mask(x, is_needed=False), has_lost_mask(x)
        mask = remembered_mask(context) if mask is None else mask
        x, context = as_float_array(x, "x"), as_float_array(context, "context")
        vars(self).pop("_last_call", None)  # `backward` could not return both gradients
        self._require_context(x, context)
        ops = Immediate(get_array_module(x), x.dtype, False, lambda: self._random)
        if mask is not None:
            ops.mask = ops.constant(checked_mask(mask, context.shape))
            context = finite_at_padding(context, ops.mask)
        arrays = (beside(own.value, x).astype(x.dtype) for own in self._parameters.values())

        def attend(queries: Array, pairs: Array) -> Array:
            return self._across(ops, queries, pairs)[0]

        y = self._between_dense(attend, x, context.astype(x.dtype, copy=False), *arrays)
        return derived(y, ()) if is_lost else remember_mask(y, own_mask)

    def _attend_in_trace(self, x: Any, context: Any, mask: Any) -> Any:
        from xpnn.tracing import array, blocks, masks

        x, context = array.lift(x), array.lift(context)
        self._require_context(x, context)
        own_mask, counts = masks.of(x), masks.of(context)
        if mask is not None:
            require_mask_shape(array.lift(mask).shape, context.shape)
            counts = masks.as_mask(array.lift(mask))
        arrays = [getattr(self, name) for name in self._parameters]
        key, site = (id(self), current().next_serial()), user_site()
        part = blocks.Block(key, repr(self), self._across, site=site, layer=self)

        def attend(queries: Any, pairs: Any) -> Any:
            return blocks.block(part, queries, queries.shape, counts, context=pairs)

        with current().in_library():
            y = self._between_dense(attend, masks.detached(x), masks.detached(context), *arrays)
        return masks.detached(y) if own_mask is None else masks.attached(y, own_mask)

    def _require_context(self, x: Array, context: Array) -> None:
        for sequences in (x, context):
            require_sequences(sequences, self.width)
        if self.causal:
            raise ValueError(f"{self!r} is causal, so it attends to its own steps, not a context")
        if len(x) != len(context):
            raise ValueError(f"x has {len(x)} sequences, but its context has {len(context)}")

    def _between_dense(
        self, attend: Callable[[Array, Array], Array], x: Array, context: Array, *arrays: Array
    ) -> Array:
        (weights, bias, out_weights, out_bias), width = arrays, self.width
        queries = x @ weights[:, :width] + bias[:width]
        return attend(queries, context @ weights[:, width:] + bias[width:]) @ out_weights + out_bias

    def _across(self, ops: Ops, queries: Value, pairs: Value) -> tuple[Value, Backward]:
        """`pairs` holds each key beside its value, and `ops.mask` is theirs."""

        def stacks(queries: Value, pairs: Value) -> list[Value]:
            return _by_head(queries, self.heads, 1) + _by_head(pairs, self.heads, 2)

        attention = Attention(ops, stacks(queries, pairs), None, ops.mask)
        attention.forward(*_by_head(mixed := ops.empty(queries.shape), self.heads, 1))

        def backward(error: Value) -> Value:
            errors = ops.empty(queries.shape), ops.empty(pairs.shape)
            attention.backward(_by_head(error, self.heads, 1)[0], stacks(*errors))
            return errors

        return mixed, backward
