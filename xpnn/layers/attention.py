"""Self-attention."""

import math

from xpnn.backend.attention import Attention
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.dense import affine
from xpnn.layers.embedding import require_sequences
from xpnn.parameter import Parameter


def _by_head(sequences: Value, heads: int, groups: int) -> list[Value]:
    """View (n, length, groups * width) as `groups` stacks of (n, heads, length, width / heads)."""
    parts = sequences.reshape(*sequences.shape[:2], groups, heads, -1).transpose(2, 0, 3, 1, 4)
    return [parts[group] for group in range(groups)]


class MultiHeadAttention(FusedLayer):
    """softmax(q kᵀ / √d) v in each of `heads` heads, between two dense layers.

    The columns of `qkv_weights`, (width, 3 width), make the queries, keys and values in that order;
    `out_weights` mixes the heads. If `causal`, a step sees only itself and those before it.
    """

    takes_sequences = True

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
        attention = Attention(ops, _by_head(qkv, heads, 3), 0 if self.causal else None)
        mixed = ops.empty(x.shape)
        attention.forward(*_by_head(mixed, heads, 1))
        y, out_backward = affine(ops, mixed, own["out_weights"], own["out_bias"])

        def backward(error: Value) -> Value:
            (mixed_error,) = _by_head(out_backward(error), heads, 1)
            qkv_error = ops.empty(qkv.shape)
            attention.backward(mixed_error, _by_head(qkv_error, heads, 3))
            return qkv_backward(qkv_error)

        return y, backward
