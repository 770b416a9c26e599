"""A network's traced layers, and its traced loss, for one shape of batch."""

from collections.abc import Container, Sequence
from functools import cached_property, partial
from itertools import combinations, islice
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from xpnn.backend.arrays import Shape, beside, lies_on_gpu
from xpnn.backend.carried import CANNOT_CARRY
from xpnn.backend.devices import array_module
from xpnn.backend.recorder import Recorder
from xpnn.backend.views import Value
from xpnn.data.fields import Field, Packed, named_parts, shape_of, unpacked
from xpnn.errors import TracingError
from xpnn.layers import tracing
from xpnn.layers.base import BaseLayer, FusedLayer, batch_shape
from xpnn.layers.tree import parameters_of, reachable, walk
from xpnn.losses import Loss, TracedLoss
from xpnn.parameter import Parameter
from xpnn.runtime import forks, slips
from xpnn.runtime.logits import logits_of
from xpnn.runtime.probing import Probe
from xpnn.tracing import masks, mixing, steps
from xpnn.tracing.array import Traced, emit, is_traced, lift
from xpnn.tracing.gradients import backpropagate
from xpnn.tracing.guarding import (
    guarded,
    prepared,
    require_no_alias,
    start_of,
    traced_parts,
    watching,
)
from xpnn.tracing.lowering import Lowering
from xpnn.tracing.tape import Node, Tape, recording
from xpnn.tracing.watch import Watch

_MOST_TRIALS = 16  # of which fields in a dict share a length


def _other_length(shape: Shape) -> Shape:
    return (3 if shape[0] == 2 else 2, *shape[1:])


class Call(NamedTuple):
    """All that a trace depends on, beside the code and what that reads."""

    rows: int
    x_shape: Shape
    training: bool = False
    y: tuple[Shape, str] | None = None
    """One sample's shape, and its kind of dtype."""
    has_weights: bool = False
    needs_gradients: bool = False


class Traceable(NamedTuple):
    """The first layers of a network, up to the last one that has to be traced."""

    layers: Sequence[BaseLayer]
    loss: Loss | None
    """If they are all of its layers."""
    owned: Sequence[BaseLayer]
    dtype: np.dtype
    device: str


class Trace:
    def __init__(self, source: Traceable, call: Call) -> None:
        self._source, self.call = source, call
        self._tape = tape = Tape(source.dtype, source.device)
        tape.training, tape.owned = call.training, set(map(id, reachable(source.owned)))
        self._watches: list[Watch] = []
        self._inputs: list[Node] = []
        self._mask_checks: list[Node] = []
        self.shapes: list[Shape] = []
        """Of one sample of each layer's output."""
        self.calls_python = self.gives_probabilities = False
        # Not by the device: a call that is under way may outlast a move of the weights.
        weights = (parameter.value for parameter in parameters_of(source.owned))
        self._weights = sorted(byte_bounds(array) for array in weights if not lies_on_gpu(array))
        # Tracing sets attributes on the layers for a while.
        with forks.setting_up, recording(tape):
            self._trace()
        self._signature = [
            (n.op, [a.number for a in n.args], n.setting, n.shape) for n in tape.nodes
        ]

    def _input(self, shape: Shape, kind: str = "f") -> Any:
        matrix = emit("input", [], (self.call.rows, int(np.prod(shape))), kind, len(self._inputs))
        self._inputs.append(matrix.node)
        return unpacked(matrix, shape)

    def _trace(self) -> None:
        loss, call = self._source.loss, self.call
        value = self._given = self._input(call.x_shape)
        self._tape.network_input = value.node if is_traced(value) else None
        for index, layer in enumerate(self._source.layers):
            try:
                value = self._through(layer, value)
                output, shape = self._as_rows(value)
            except (ValueError, IndexError) as error:
                given = self.shapes[-1] if self.shapes else call.x_shape
                shown = given if isinstance(given, Packed) else batch_shape(given)
                where = f"layer {index}, {layer!r}, whose input is {shown}"
                error.add_note(f"This is in {where}, for a batch of n = {call.rows} rows.")
                raise
            self.shapes.append(shape)
        self._output = None if output is None else output.node
        self._result = output if named_parts(value) is None else value
        if len(self._source.layers) < len(self._source.owned):
            self._require_one_array(self._source.owned[len(self._source.layers)], value)
        self._head, self._mask = self._output, self._mask_of(value, output)
        if isinstance(loss, TracedLoss):
            if call.y is not None:
                self._head = self._loss_parts(loss, value).node
        elif loss is not None and loss.absorbs and is_traced(value):
            assert output is not None
            last = self._source.layers[-1]
            logits = logits_of(output, loss.absorbs, last)
            self.gives_probabilities = logits is not None
            self._head = self._output if logits is None else logits.node

    def _guarded(self, root: Any, function: Any, *args: Any) -> Any:
        result, watch = guarded(root, function, args, tracing.attributes_in_trace)
        require_no_alias(watch, self._weights, root)
        self._watches.append(watch)
        self._settle_masks(result, root)
        return result

    def _settle_masks(self, result: Any, code: Any) -> None:
        if self._tape.masks is not None:
            self._mask_checks += self._tape.masks.settle(traced_parts(result), start_of(code))

    def _mask_of(self, value: Any, output: Any) -> Node | None:
        """For the layers and the loss that record themselves, and for the metrics."""
        if self._tape.masks is None or output is None:
            return None
        parts = named_parts(value)
        if parts is not None:  # which only the user's own loss and metrics can take
            return None
        mask = masks.of(output)
        self._settle_masks(output, self._source.layers[-1])
        return None if mask is None else mask.node

    def _require_one_array(self, layer: BaseLayer, value: Any) -> None:
        if not layer.is_traced and named_parts(value) is not None:
            raise TypeError(
                f"{layer!r} takes one array, but is given a {type(value).__name__} of them; put "
                "a layer of your own before it, whose forward makes one"
            )

    def _through(self, layer: BaseLayer, value: Any) -> Any:
        self._require_one_array(layer, value)
        if not layer.is_traced and np.ndim(value) == 1:
            value = lift(value).reshape(-1, 1)
        if not any(member.is_traced for member in walk([layer])):
            with prepared(watching(layer), tracing.attributes_in_trace):
                return layer(value)  # the model itself sees any edit that matters to such a layer
        try:
            return self._guarded(layer, partial(tracing.called, layer), value)
        except TracingError:
            if self._tape.masks is not None:  # which Python would not see
                raise
            if self.call.needs_gradients and not self._inherits_backward(layer, value):
                raise
        self.calls_python = True
        if not self.call.needs_gradients:
            return tracing.in_python(layer, value)
        return tracing.as_block(layer, value, in_python=True)

    def _inherits_backward(self, layer: BaseLayer, x: Any) -> bool:
        """A built-in layer's is right for a subclass that only looks on, as one that logs does."""
        if not (isinstance(layer, FusedLayer) and layer.is_users and is_traced(x)):
            return False
        probe = Probe("", False, array_module(self._source.device), self._source.dtype)
        with recording(None):
            return probe.does_as_its_parent(layer, x.shape[1:])

    def _as_rows(self, value: Any) -> tuple[Any, Shape]:
        """One array as it is, with at least two axes; several side by side, if all have rows."""
        rows = self.call.rows
        if value is None:
            raise TypeError("forward returned None")
        if (parts := named_parts(value)) is None:
            array = lift(value)
            if array.shape[:1] != (rows,):
                raise ValueError(f"forward turned a batch of {rows} rows into shape {array.shape}")
            array = array.astype(float) if array.ndim > 1 else array.astype(float).reshape(-1, 1)
            return array, array.shape[1:]
        arrays = {name: lift(p) for name, p in parts.items() if named_parts(p) is None}
        with_rows = {name: array for name, array in arrays.items() if array.shape[:1] == (rows,)}
        shape = shape_of(with_rows, dict if isinstance(value, dict) else tuple)
        if len(with_rows) < len(parts) or not parts:
            return None, shape
        if self._tape.masks is not None:  # this joining is not the user's
            arrays = {name: masks.detached(array) for name, array in arrays.items()}
        return np.concatenate(
            [a.reshape(rows, -1).astype(float) for a in arrays.values()], 1
        ), shape

    def _loss_parts(self, loss: TracedLoss, outputs: Any) -> Any:
        """Each row's part of the batch's loss, as a column."""
        assert self.call.y is not None
        rows, y = self.call.rows, self._input(*self.call.y)
        result = self._guarded(loss.formula, loss.formula, y, outputs)
        site = start_of(loss.formula)
        if result is None or named_parts(result) is not None:
            raise TypeError(f"{site}: the loss must return one array, not {result!r}")
        result = lift(result)
        slips.require_no_crossing(self._tape, self._inputs[0], self._inputs[1], site)
        if result.shape[:1] not in ((), (rows,), (1,)) or result.size not in (1, rows):
            raise ValueError(
                f"{site}: the loss must return one value a sample, or their mean, but for {rows} "
                f"samples it returned shape {result.shape}; sum or average over the other axes"
            )
        parts = np.broadcast_to(result.reshape(-1, 1) * (1 / rows), (rows, 1))
        if not self.call.has_weights:
            return parts
        if not result.shape or result.size != rows:
            raise ValueError(f"{site}: sample_weight needs a loss that returns one value a sample")
        return parts * self._input((1,))

    @property
    def has_output(self) -> bool:
        return self._output is not None

    def ends(self) -> tuple[Tape, dict[Any, Node], dict[Any, Node]]:
        """The tape, and its inputs and outputs by name. A lone array's name is None.

        Its mask follows it, if it hands one on.
        """

        def nodes(value: Any) -> dict[Any, Node]:
            return {key: lift(a).node for key, a in (named_parts(value) or {None: value}).items()}

        with recording(self._tape):
            mask = {"mask": self._mask} if self._mask and self.hands_on_mask else {}
            return self._tape, nodes(self._given), nodes(self._result) | mask

    @property
    def hands_on_mask(self) -> bool:
        """Whether layers follow that need its output's mask."""
        return self._mask is not None and len(self._source.layers) < len(self._source.owned)

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether a row's output depends on the others in its batch, or on its place there."""
        try:
            other = Trace(self._source, self.call._replace(rows=mixing.ROWS))
        except (ValueError, IndexError, TracingError):
            return False
        return other._output is not None and mixing.mixes_rows(other._tape, other._output)

    def require_stepwise(self) -> None:
        """For a state. Its sequences are found by trying another length."""
        if isinstance(shape := self.call.x_shape, Packed):
            base = self._at(shape)
            is_refused = base is not None and any(map(base._field_needs_whole, shape.fields))
        else:
            other = self._at(_other_length(shape))
            is_refused = other is not None and other._needs_whole([None])
        if is_refused:
            raise ValueError(CANNOT_CARRY)

    def _at(self, x_shape: Shape) -> "Trace | None":
        """None if the code cannot take that shape."""
        try:
            return Trace(self._source, Call(2, x_shape))
        except (ValueError, IndexError, TracingError):
            return None

    def _needs_whole(self, names: Sequence[Any]) -> bool:
        tape, inputs, outputs = self.ends()
        return steps.needs_whole_sequences(tape, [inputs[n] for n in names], outputs.values())

    def _carried_lengths(self) -> list[Shape]:
        """Of the sequences that go to layers which carry something, or out of the trace."""
        tape, _, outputs = self.ends()
        blocks = (n for n in tape.nodes if n.op == "block" and n.setting.layer.mixes_steps)
        ends = *(node.args[0] for node in blocks), *outputs.values()
        return [node.shape[1:2] for node in ends if len(node.shape) > 2]

    def _field_needs_whole(self, field: Field) -> bool:
        """One that sets none of those lengths, as a context for attention, comes whole each time.

        It is resized with the fewest others that have to match it.
        """
        fields = cast(Packed, self.call.x_shape).fields
        alike = [one for one in fields if one != field and one.shape[:1] == field.shape[:1]]
        groups = (group for size in range(len(alike) + 1) for group in combinations(alike, size))
        for group in islice(groups, _MOST_TRIALS if field.shape else 0):
            resized = {f: f._replace(shape=_other_length(f.shape)) for f in (field, *group)}
            if other := self._at(Packed(tuple(resized.get(one, one) for one in fields))):
                is_in_pieces = other._carried_lengths() != self._carried_lengths()
                return is_in_pieces and other._needs_whole([one.name for one in resized])
        return False

    def reads(self, *names: str) -> bool:
        return any(watch.reads(name) for watch in self._watches for name in names)

    def holds(self) -> bool:
        """Whether nothing that the code reads has changed."""
        return all(map(Watch.holds, self._watches))

    def refresh(self) -> bool:
        """Take up any changed numbers and arrays. False if the computation itself has changed."""
        if self.holds():
            return True
        new = Trace(self._source, self.call)
        if new._signature != self._signature:
            return False
        for node, values in new._tape.constants.items():
            if (memory := self._lowering.constants.get(node.number)) is not None:
                memory[...] = beside(values.reshape(-1), memory)
        self._watches = new._watches
        return True

    def lower(
        self,
        ops: Recorder,
        inputs: Sequence[Value],
        wants_output: bool,
        trained: Container[Parameter] = (),
    ) -> None:
        """`inputs` are x, then any y and weights. Then come `output`, `head` and `backward`."""
        roots: list[Any] = [self._head] * (self.call.y is not None) + [self._output] * wants_output
        if None in roots:
            raise ValueError(
                "for predictions, metrics and built-in layers or losses, each output of a layer "
                "must be an array with a row for each sample"
            )
        self._gradients: dict[Node, Node] = {}
        if self.call.needs_gradients:
            self._differentiate(trained)
        self._ops = ops
        roots += [*self._mask_checks, *[self._mask] * (self._mask is not None)]
        self._lowering = Lowering(ops, self._tape, [*roots, *self._gradients.values()])
        self.checks = self._lowering.checks
        for node, value in zip(self._inputs, inputs, strict=False):
            self._lowering.bind(node, value)
        for node in self._mask_checks:
            self._lowering.value(node)
        ops.mask = self._mask and self._lowering.contiguous(self._mask, self._mask.shape)

    def _differentiate(self, trained: Container[Parameter]) -> None:
        assert self._head is not None
        sources = [
            node
            for node in self._tape.nodes
            if node.op == "pulse" or (node.op == "parameter" and node.setting[0] in trained)
        ]
        with recording(self._tape):
            error = emit("input", [], self._head.shape, "f", "error")
            found = backpropagate(Traced(self._head), error, sources, is_outermost=True)
            self._error, self._gradients = error.node, {s: g.node for s, g in found.items()}
        slips.require_one_use(self._tape)
        slips.warn_of_strays(self._tape, [one for watch in self._watches for one in watch.objects])

    def output(self) -> Value:
        assert self._output is not None
        return self._lowering.for_layer(self._lowering.value(self._output))

    def head(self) -> Value:
        """What the gradient comes back to: the output, its logits, or a traced loss."""
        assert self._head is not None
        return self._lowering.for_layer(self._lowering.value(self._head))

    def backward(self, error: Value) -> None:
        ops, lowering = self._ops, self._lowering
        lowering.bind(self._error, error)
        for source, node in sorted(self._gradients.items(), key=lambda pair: pair[1].number):
            gradient = lowering.contiguous(node, node.shape or (1,))
            if source.op == "pulse":
                continue
            if not gradient.buffer.is_temporary:  # it may be weights that are updated first
                gradient, weights = ops.empty(gradient.shape), gradient
                ops.copy(weights, gradient)
            ops.add_gradient(source.setting[0], gradient)
