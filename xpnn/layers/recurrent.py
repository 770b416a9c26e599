"""The LSTM and the GRU."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xpnn.backend.carried import NEEDS_ALL_STEPS
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, as_matrix
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.dense import affine
from xpnn.layers.embedding import require_sequences
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas import recurrent as formulas

REVERSE = "reverse_"
"""Begins the names of the parameters that read a sequence from its end."""


class _Step(NamedTuple):
    """One time's part of a run's sequences. Each has a row for each of them."""

    mask: Value
    gates: Value
    """At first the input's share of them; afterwards the gates themselves."""
    last_hidden: Value
    saved: Value
    """What else the way back needs: an LSTM's last cell, or a GRU's fed-back news."""


class Recurrent(FusedLayer):
    """What the two share. Each gives its step forward and its step back."""

    takes_sequences = mixes_steps = True
    bidirectional = False
    _gate_count: int
    _state_count: int

    def __init__(
        self, in_size: int, hidden_size: int, last_only: bool = False, bidirectional: bool = False
    ) -> None:
        self.in_size = whole_number("in_size", in_size)
        self.hidden_size = size = whole_number("hidden_size", hidden_size)
        self.last_only, self.bidirectional = bool(last_only), bool(bidirectional)
        cols = self._gate_count * size
        for prefix in ("", REVERSE) if self.bidirectional else ("",):
            self._parameters[f"{prefix}input_weights"] = Parameter(
                (self.in_size, cols), math.sqrt(1 / max(self.in_size, size))
            )
            self._parameters[f"{prefix}hidden_weights"] = Parameter(
                (size, cols), math.sqrt(1 / (3 * size))
            )
            self._add_biases(prefix)

    def fixed_settings(self) -> tuple[object, ...]:
        return self.in_size, self.hidden_size, self.last_only, self.bidirectional

    def _directions(self) -> list[dict[str, Parameter]]:
        """The parameters of each, by the names that the first has."""
        both: list[dict[str, Parameter]] = [{}, {}]
        for name, parameter in self._parameters.items():
            both[name.startswith(REVERSE)][name.removeprefix(REVERSE)] = parameter
        return both if "hidden_weights" in both[1] else both[:1]

    def _add_biases(self, prefix: str) -> None:
        raise NotImplementedError

    def _step(
        self, ops: Ops, now: _Step, fed: Value, state: Sequence[Value], output: Value
    ) -> None:
        """Move `state` on in place. `fed` is the hidden state's share of the gates."""
        raise NotImplementedError

    def _step_back(
        self, ops: Ops, now: _Step, error: Value, state: Sequence[Value], out: Sequence[Value]
    ) -> Value:
        """Fill `out` with the errors of the input's share of the gates, and of the fed-back share.

        `state` has the state's errors. Returns the part of the last hidden state's error that does
        not come through the gates.
        """
        raise NotImplementedError

    def _split(self, matrix: Value) -> list[Value]:
        size = matrix.shape[1] // self._gate_count
        return [matrix[:, gate * size : (gate + 1) * size] for gate in range(self._gate_count)]

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        directions, last_only = self._directions(), self.last_only
        require_sequences(x, directions[0]["input_weights"].shape[0])
        if len(directions) > 1 and ops.carried is not None:
            raise ValueError(NEEDS_ALL_STEPS)
        (count, length, _), size = x.shape, directions[0]["hidden_weights"].shape[0]
        x, width = ops.contiguous(x), len(directions) * size
        every, last = ops.empty((count, length, width)), ops.empty((count, width))
        backwards, halves = [], [slice(start, start + size) for start in range(0, width, size)]
        for own, half in zip(directions, halves, strict=True):
            hidden, back = self._run(ops, own, x, every[:, :, half], is_reversed=half.start > 0)
            ops.copy(hidden, last[:, half])
            backwards.append(back)
        ops.mask = None if last_only else ops.mask

        def backward(error: Value) -> Value:
            error = ops.contiguous(error)
            first, *other = (
                back(error[:, half] if last_only else error[:, :, half])
                for back, half in zip(backwards, halves, strict=True)
            )
            return ops.map(arithmetic.add, first, *other) if other else first

        return last if last_only else every, backward

    def _run(
        self, ops: Ops, own: dict[str, Parameter], x: Value, outputs: Value, is_reversed: bool
    ) -> tuple[Value, Backward]:
        """One direction. Returns its last hidden state, and the way back from that or `outputs`."""
        (count, length, size), mask, one = outputs.shape, ops.mask, ops.scalar(1)
        weights, bias = ops.read(own["hidden_weights"]), own.get("hidden_bias")
        fed_bias, nothing = bias and ops.read(bias), ops.zeros((count, size))
        # The input's share of every step's gates is one large product.
        gates, input_backward = affine(ops, x, own["input_weights"], own["bias"])
        last_hidden, saved = ops.empty(outputs.shape), ops.empty(outputs.shape)

        def step_at(at: Callable[[Value], Value]) -> _Step:
            return _Step(one if mask is None else at(mask), *map(at, (gates, last_hidden, saved)))

        def fresh(start: Value) -> Value:
            ops.copy(start, value := ops.empty((count, size)))
            return value

        state = [
            fresh(nothing) if ops.carried is None else ops.carried.kept((count, size))
            for _ in range(self._state_count)
        ]
        for at in ops.loop(length, is_reversed):
            fed = ops.matmul(state[0], weights, fed_bias, repeats_b=True)
            self._step(ops, step_at(at), fed, state, at(outputs))

        def backward(error: Value) -> Value:
            errors = [fresh(error if error.ndim == 2 else nothing)]
            errors += (fresh(nothing) for _ in state[1:])
            transposed = ops.contiguous(weights.T)
            # The gates have just been read, so their memory is in cache.
            gate_errors = gates if ops.goes_back_once else ops.empty(gates.shape)
            fed_errors = gate_errors if bias is None else ops.empty(gates.shape)
            for at in ops.loop(length, not is_reversed):
                now, out = step_at(at), (at(gate_errors), at(fed_errors))
                kept = self._step_back(
                    ops, now, nothing if error.ndim == 2 else at(error), errors, out
                )
                fed_back = ops.matmul(out[1], transposed, repeats_b=True)
                ops.map(arithmetic.add, fed_back, kept, out=[errors[0]])
            rows = as_matrix(fed_errors)
            ops.add_gradient(own["hidden_weights"], ops.matmul(as_matrix(last_hidden).T, rows))
            if bias is not None:
                ops.add_gradient(bias, ops.sum_rows(rows))
            return input_backward(gate_errors)

        return state[0], backward


class LSTM(Recurrent):
    """A long short-term memory, which starts each sequence from zeros or from a `State`.

    It gives (n, length, hidden_size), or only the last step, (n, hidden_size), if `last_only`. It
    skips padded steps, and gives zeros for them. If `bidirectional`, a second one reads from the
    end, and its outputs follow the first's, for a width of 2 hidden_size.

    The columns of `input_weights`, `hidden_weights` and `bias` are the input, forget, cell and
    output gates, as in PyTorch. The forget gate's bias starts at one. The second direction has
    `reverse_input_weights` and so on.
    """

    _gate_count, _state_count = 4, 2

    def _add_biases(self, prefix: str) -> None:
        self.add_parameter(f"{prefix}bias", np.repeat([0, 1, 0, 0], self.hidden_size))

    def _step(
        self, ops: Ops, now: _Step, fed: Value, state: Sequence[Value], output: Value
    ) -> None:
        inputs = self._split(ops.map(arithmetic.add, fed, now.gates))
        out = now.last_hidden, now.saved, *self._split(now.gates), output, *state
        ops.map(formulas.lstm, *inputs, *state, per_row=[now.mask], out=out)

    def _step_back(
        self, ops: Ops, now: _Step, error: Value, state: Sequence[Value], out: Sequence[Value]
    ) -> Value:
        inputs = error, *self._split(now.gates), now.saved, *state
        results = *self._split(out[0]), None, state[1]
        return ops.map(formulas.lstm_backward, *inputs, per_row=[now.mask], out=results)[4]


class GRU(Recurrent):
    """A gated recurrent unit. Its settings, its outputs and its padding are those of `LSTM`.

    The columns of `input_weights`, `hidden_weights`, `bias` and `hidden_bias` are the reset, update
    and new gates, as in PyTorch: the reset gate scales the hidden state's product and its bias.
    """

    _gate_count, _state_count = 3, 1

    def _add_biases(self, prefix: str) -> None:
        for name in ("bias", "hidden_bias"):
            self._parameters[prefix + name] = Parameter((3 * self.hidden_size,))

    def _step(
        self, ops: Ops, now: _Step, fed: Value, state: Sequence[Value], output: Value
    ) -> None:
        gates = self._split(now.gates)
        out = now.last_hidden, now.saved, *gates, output, *state
        ops.map(formulas.gru, *gates, *self._split(fed), *state, per_row=[now.mask], out=out)

    def _step_back(
        self, ops: Ops, now: _Step, error: Value, state: Sequence[Value], out: Sequence[Value]
    ) -> Value:
        inputs = error, *self._split(now.gates), now.saved, now.last_hidden, *state
        results = *self._split(out[0]), *self._split(out[1])
        return ops.map(formulas.gru_backward, *inputs, per_row=[now.mask], out=results)[6]
