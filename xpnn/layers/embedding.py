"""Learned vectors for tokens and for positions."""

from xpnn.backend.arrays import Array, is_sparse
from xpnn.backend.operations import Lookup, ScatterAdd
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, as_matrix
from xpnn.checks import switch, whole_number
from xpnn.data.validation import require_indices
from xpnn.layers import masking
from xpnn.layers.base import Backward, FusedLayer
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic

MOST_TOKENS = 2**24  # tokens travel as floats, and float32 counts exactly this far


def require_sequences(x: Value, width: int) -> None:
    if x.ndim != 3 or x.shape[2] != width:
        raise ValueError(f"expected sequences of shape (n, length, {width})")


class Embedding(FusedLayer):
    """Replace each token, a whole number below `count`, by its row of `weights`.

    The token `padding` gives zeros. In a network, its steps are left out by all later layers, and
    by the loss and the metrics.

    With `sparse`, a step updates only the rows that its batch uses, as PyTorch's `SparseAdam` does,
    and costs the same for any `count`. The other rows get no momentum and no decay in that step.
    """

    takes_tokens = True
    padding: int | None = None
    sparse = False

    def __init__(
        self, count: int, width: int, padding: int | None = None, sparse: bool = False
    ) -> None:
        self.count, self.width = whole_number("count", count), whole_number("width", width)
        self.sparse = switch("sparse", sparse)
        if self.count > MOST_TOKENS:
            raise ValueError(f"count can be at most {MOST_TOKENS:,}, not {count:,}")
        self.padding = None if padding is None else whole_number("padding", padding, least=0)
        if self.padding is not None and self.padding >= self.count:
            raise ValueError(f"padding must be a token, from 0 to {count - 1}, not {padding}")
        self._parameters["weights"] = Parameter((self.count, self.width), spread=1.0)

    def fixed_settings(self) -> tuple[object, ...]:
        return self.count, self.width, self.padding, self.sparse

    def check_input(self, samples: Array) -> None:
        if is_sparse(samples):
            raise ValueError("tokens cannot be sparse")
        require_indices(samples, len(self.weights), "tokens must be whole numbers")

    def _checked(self, tokens: Array) -> Array:
        self.check_input(tokens.reshape(len(tokens), -1))
        return tokens

    def trace(self, x: Value) -> Value:
        from xpnn.tracing.indexing import checked, take_rows

        message = f"the tokens of {self!r} must be whole numbers from 0 to {self.count - 1}"
        y = take_rows(self.weights, checked(x, 0, self.count, ValueError, message))
        return y if self.padding is None else masking.embedded_in_trace(x, self.padding, y)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        weights = self._parameters["weights"]
        if x is not ops.checked_input:
            x = ops.call(self._checked, x, shapes=[x.shape])
        tokens, y = x.reshape(-1, 1), ops.empty((*x.shape, weights.shape[1]))
        ops.emit(Lookup(ops.read(weights), tokens, as_matrix(y)))

        def backward(error: Value) -> Value:
            gradient = ops.empty(weights.shape)
            ops.emit(ScatterAdd(ops.rows(error), tokens, gradient))
            ops.add_gradient(weights, gradient)
            return ops.zeros(x.shape)

        if self.padding is not None:
            return masking.embedded(ops, x, self.padding, (y, backward))
        return y, backward


class PositionEmbedding(FusedLayer):
    """Add row t of `weights` to step t of a sequence, which has at most `length` steps.

    Padded steps are not counted, and with a `State` the count goes on from the last call.
    """

    takes_sequences = mixes_steps = True

    def __init__(self, length: int, width: int) -> None:
        self.length, self.width = whole_number("length", length), whole_number("width", width)
        self._parameters["weights"] = Parameter((self.length, self.width), spread=1.0)

    def fixed_settings(self) -> tuple[object, ...]:
        return self.length, self.width

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        weights = self._parameters["weights"]
        require_sequences(x, weights.shape[1])
        count, length, _ = x.shape
        if length > weights.shape[0]:
            raise ValueError(f"the sequence is too long: its table has shape {weights.shape}")
        if ops.mask is not None or ops.carried is not None:
            return self._by_counting(ops, x)
        used = ops.read(weights)[:length].reshape(1, -1)
        y = ops.map(arithmetic.add, ops.contiguous(x).reshape(count, -1), used)

        def backward(error: Value) -> Value:
            total = ops.sum_columns(arithmetic.copy, ops.contiguous(error).reshape(count, -1))
            gradient = ops.zeros(weights.shape)
            ops.copy(total, gradient[:length].reshape(1, -1))
            ops.add_gradient(weights, gradient)
            return error

        return y.reshape(*x.shape), backward

    def _by_counting(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        weights, rows = self._parameters["weights"], ops.empty(x.shape)
        places = masking.positions(ops, *x.shape[:2]).reshape(-1, 1)
        if (carried := ops.carried) is not None:
            carried.limits.append((carried.values[-1], weights.shape[0] - x.shape[1], repr(self)))
        ops.emit(Lookup(ops.read(weights), places, as_matrix(rows)))

        def backward(error: Value) -> Value:
            gradient = ops.empty(weights.shape)
            ops.emit(ScatterAdd(ops.rows(error), places, gradient))
            ops.add_gradient(weights, gradient)
            return error

        return ops.map(arithmetic.add, ops.contiguous(x), rows), backward
