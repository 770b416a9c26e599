"""The LSTM."""

import math

import numpy as np

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, as_matrix
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.dense import affine
from xpnn.layers.embedding import require_sequences
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import sequences as formulas


def _gates(matrix: Value) -> list[Value]:
    size = matrix.shape[1] // 4
    return [matrix[:, gate * size : (gate + 1) * size] for gate in range(4)]


class LSTM(FusedLayer):
    """A long short-term memory that starts each sequence from zeros.

    It gives (n, length, hidden_size), or only the last step, (n, hidden_size), if `last_only`. The
    columns of `input_weights`, `hidden_weights` and `bias` are the input, forget, cell and output
    gates, as in PyTorch. The forget gate's bias starts at one.
    """

    takes_sequences = True

    def __init__(self, in_size: int, hidden_size: int, last_only: bool = False) -> None:
        self.in_size = whole_number("in_size", in_size)
        self.hidden_size = size = whole_number("hidden_size", hidden_size)
        self.last_only = bool(last_only)
        self._parameters.update(
            input_weights=Parameter(
                (self.in_size, 4 * size), math.sqrt(1 / max(self.in_size, size))
            ),
            hidden_weights=Parameter((size, 4 * size), math.sqrt(1 / (3 * size))),
        )
        self.add_parameter("bias", np.repeat([0, 1, 0, 0], size))

    def fixed_settings(self) -> tuple[object, ...]:
        return self.in_size, self.hidden_size, self.last_only

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        own, last_only = self._parameters, self.last_only
        require_sequences(x, own["input_weights"].shape[0])
        (count, length, _), size = x.shape, own["hidden_weights"].shape[0]
        recurrent, nothing = ops.read(own["hidden_weights"]), ops.zeros((count, size))
        # The input's share of every step's gates is one large product.
        driven, input_backward = affine(ops, x, own["input_weights"], own["bias"])

        hidden = ops.empty((count, length, size))
        cells, opened = [nothing], []
        for t in range(length):
            fed_back = (
                ops.matmul(hidden[:, t - 1], recurrent, repeats_b=True)
                if t
                else ops.zeros((count, 4 * size))
            )
            _, cell, *gates = ops.map(
                formulas.lstm,
                *_gates(driven[:, t]),
                *_gates(fed_back),
                cells[-1],
                out=[hidden[:, t]],
            )
            cells.append(cell)
            opened.append(gates)

        def backward(error: Value) -> Value:
            error = ops.contiguous(error)
            gate_errors, transposed = ops.empty(driven.shape), ops.contiguous(recurrent.T)
            carried, cell_error = error if last_only else nothing, nothing
            for t in reversed(range(length)):
                errors = (nothing if last_only else error[:, t], carried, cell_error)
                *_, cell_error = ops.map(
                    formulas.lstm_backward,
                    *errors,
                    *opened[t],
                    cells[t],
                    cells[t + 1],
                    out=_gates(gate_errors[:, t]),
                )
                if t:
                    carried = ops.matmul(gate_errors[:, t], transposed, repeats_b=True)
            before = ops.zeros(hidden.shape)
            if length > 1:
                ops.copy(hidden[:, :-1], before[:, 1:])
            ops.add_gradient(
                own["hidden_weights"], ops.matmul(as_matrix(before).T, as_matrix(gate_errors))
            )
            return input_backward(gate_errors)

        return ops.contiguous(hidden[:, -1]) if last_only else hidden, backward
