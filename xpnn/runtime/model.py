"""A network's layers and loss, as they stood when its steps were recorded."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xpnn import revision
from xpnn.backend.arrays import Array, Shape, to_device
from xpnn.backend.devices import array_module, cpu_rounds
from xpnn.backend.loop import unrolled_count
from xpnn.backend.recorder import Recorder
from xpnn.backend.sparse import is_only_multiplied
from xpnn.backend.views import Value
from xpnn.data.fields import Packed
from xpnn.errors import TracingError
from xpnn.layers.base import Backward, BaseLayer, FusedLayer, record_chain
from xpnn.layers.dense import FCLayer
from xpnn.layers.input import first_dense, input_shape
from xpnn.layers.reshape import Flatten
from xpnn.layers.residual import Residual
from xpnn.layers.tree import frozen_in, is_frozen, parameters_of, rate_scales, reachable, walk
from xpnn.losses import CustomLoss, Loss, TracedLoss
from xpnn.runtime.ending import Ending
from xpnn.runtime.lazy import Journals, sparse_tables
from xpnn_kernels.cpu.target import host

if TYPE_CHECKING:
    from xpnn.runtime.trace import Trace

_MOST_OUTLINES = 1024


def calls_python(layers: Sequence[BaseLayer], loss: object) -> bool:
    """A layer that a traced one holds counts, but one in a `backward`'s hands adds nothing."""
    return isinstance(loss, CustomLoss) or any(layer.runs_in_python for layer in reachable(layers))


def _count_traced(layers: Sequence[BaseLayer], loss: Loss | None) -> int:
    """How many layers, from the first, go into the trace. The rest record themselves."""
    if isinstance(loss, TracedLoss):
        return len(layers)
    traced = (i for i, layer in enumerate(layers) if any(la.is_traced for la in walk([layer])))
    count = max(traced, default=-1) + 1
    # Such layers may be a softmax, or follow one, and the loss must know.
    is_plain = not any(layer.runs_in_python or layer.named_parameters() for layer in layers[count:])
    return len(layers) if count and is_plain else count


class Outline(NamedTuple):
    """What a trial recording tells of predicting one sample of some shape."""

    shapes: list[Shape]
    """Of the input, and of each layer's output."""
    activations: int
    """How many numbers those hold in all."""
    work: int
    """In multiply-adds, roughly."""
    operations: int
    trace: "Trace | None"
    is_masked: bool
    """Whether the output has steps, of which some may be padding."""
    only_multiplies_input: bool
    """If so, rows that are mostly zeros stay compressed."""


class Model:
    def __init__(
        self,
        layers: Sequence[BaseLayer],
        loss: Loss | None,
        dtype: np.dtype,
        device: str = "cpu",
        precision: str = "full",
    ) -> None:
        self.device, self.precision = device, precision
        self.layers, self.loss, self.dtype = list(layers), loss, dtype
        self.parameters = parameters_of(layers)
        self.calls_python = calls_python(layers, loss)
        self.users_layers = [layer for layer in reachable(layers) if layer.is_users]
        self.traced = _count_traced(layers, loss)
        """How many of the first layers are traced."""
        self.runs_users_code = self.calls_python or self.traced > 0
        self.rate_scales = rate_scales(layers)
        self.frozen = frozen_in(layers)
        still = set(parameters_of(self.frozen.values()))
        self.changing = [parameter for parameter in self.parameters if parameter not in still]
        """The parameters that are not frozen, statistics among them."""
        self.sparse_tables, self.journals = sparse_tables(layers), Journals()
        self.ending = Ending(self.layers, loss, self.traced)
        first = self.layers[0]
        self.takes_tokens = first.takes_tokens
        self.checks_input = first.takes_tokens or (
            isinstance(first, FusedLayer) and first.checks_input
        )
        self.outlines: dict[Shape, Outline] = {}
        """For each shape of sample, the latest last."""
        self._revision = revision.current
        self._blocks = [
            (layer, layer.fixed_settings()) for layer in walk(layers) if isinstance(layer, Residual)
        ]
        self._recorded_from = self._snapshot(self.layers)
        # Holding these keeps their ids from being reused.
        self._kept = reachable(layers), [parameter.value for parameter in self.parameters]

    @staticmethod
    def _snapshot(layers: Sequence[BaseLayer]) -> list[object]:
        return [
            (
                (id(layer), layer.runs_in_python, layer.is_traced, layer.fixed_settings()),
                (is_frozen(layer), layer.lr_scale),
                [(id(p.value), p.trainable) for p in layer._parameters.values()],
            )
            for layer in reachable(layers)
        ]

    def is_untouched(self, layers: Sequence[BaseLayer]) -> bool:
        """A quick look, which does for built-in layers. False may be a false alarm."""
        if self._revision is not revision.current or layers != self.layers:
            return False
        return not self._blocks or all(
            block.fixed_settings() == inner for block, inner in self._blocks
        )

    def describes(self, layers: Sequence[BaseLayer], loss: Loss | None) -> bool:
        if loss is not self.loss:
            return False
        if not self.runs_users_code and self.is_untouched(layers):
            return True
        self.ending.reconsider()
        mark = revision.current
        if self._snapshot(layers) != self._recorded_from:
            return False
        self._revision = mark
        for given, outline in list(self.outlines.items()):
            if outline.trace is not None and not outline.trace.refresh():
                self.outlines.pop(given, None)
        return True

    def still_has(self, trace: "Trace | None") -> bool:
        """Whether a step with this trace can run, after taking up any changed numbers."""
        if trace is None or trace.holds():
            return True
        return self.describes(self.layers, self.loss) and trace.refresh()

    def gives_probabilities(self, outputs: Array, given: Shape) -> bool:
        """Whether these predictions, for samples of that shape, have had the loss's activation."""
        if (trace := self.outline(given).trace) and trace.gives_probabilities:
            return True
        return self.ending.gives_probabilities(to_device(outputs, self.device), self.shapes(given))

    @property
    def first_dense(self) -> FCLayer | None:
        return first_dense(self.layers)

    def input_shape(self, given: Shape) -> Shape:
        """The shape in which the first layer sees a sample."""
        if isinstance(given, Packed):
            if not self.traced:
                raise TypeError(
                    f"x is a dict, but {self.layers[0]!r} takes one array; put first a layer of "
                    f"your own with forward(self, {', '.join(str(f.name) for f in given.fields)})"
                )
            return given
        return input_shape(self.layers, given)

    def output_shape(self, given: Shape) -> Shape:
        """Of one sample, as the user gets it: the textbook's (n, 1, d) gives (n, 1, k)."""
        first, *_, last = self.shapes(given)
        if isinstance(last, Packed):
            return last
        is_squeezed = given[:-1] == (1,) and len(first) == len(last) == 1
        flattens = any(isinstance(layer, Flatten) for layer in self.layers)
        return (1, *last) if is_squeezed and not flattens else last

    def trace(self, rows: int, given: Shape, *call: Any) -> "Trace | None":
        """Of the layers that need one. `call` is the rest of a `Call`."""
        if not self.traced:
            return None
        from xpnn.runtime.trace import Call, Trace, Traceable

        loss = self.loss if self.traced == len(self.layers) else None
        source = Traceable(self.layers[: self.traced], loss, self.layers, self.dtype, self.device)
        trace = Trace(source, Call(rows, self.input_shape(given), *call))
        self.calls_python |= trace.calls_python
        return trace

    def prepare(self, ops: Recorder, compiled: bool = True) -> None:
        ops.frozen, ops.rate_scales = self.frozen, self.rate_scales
        ops.may_round = self.device == "cpu" and cpu_rounds(self.precision, self.dtype)
        ops.lanes = host().lanes(self.dtype) if compiled and self.device == "cpu" else 0

    def forward(
        self, ops: Recorder, x: Value, trace: "Trace | None" = None
    ) -> tuple[list[Value], list[Backward]]:
        """The input and output of each layer that records itself, and each one's way back.

        The trace has been lowered on x, and the first of them takes its output.
        """
        ops.checked_input = x
        if trace is None:
            return record_chain(ops, self.layers, x)
        return record_chain(ops, self.layers[self.traced :], trace.output(), self.traced)

    def outline(self, given: Shape, all_rows: int = 0) -> Outline:
        if (outline := self.outlines.get(given)) is None:
            try:
                outline = self._outline(given, 2 if self.traced else 1)
            except (ValueError, IndexError, TracingError):
                if not (self.traced and all_rows):
                    raise
            # A graph's layers may work only on all of its nodes at once.
            outline = self.outlines[given] = outline or self._outline(given, all_rows)
            for old in list(self.outlines)[:-_MOST_OUTLINES]:
                self.outlines.pop(old, None)
        return outline

    def _outline(self, given: Shape, rows: int) -> Outline:
        ops = Recorder(array_module(self.device), self.dtype, training=False)
        self.prepare(ops, compiled=False)
        shapes, trace = [self.input_shape(given)], self.trace(rows, given)
        x = ops.empty((rows, *shapes[0]))
        if trace is not None:
            shapes += trace.shapes
            trace.lower(ops, [x], wants_output=trace.has_output)
        if trace is None or trace.has_output:
            shapes += (value.shape[1:] for value in self.forward(ops, x, trace)[0][1:])
        work = sum(operation.work for operation in ops.operations) // rows
        sizes = sum(map(math.prod, shapes)), work, unrolled_count(ops.operations)
        only_multiplies = is_only_multiplied(x, ops.operations)
        return Outline(shapes, *sizes, trace, ops.mask is not None, only_multiplies)

    def needs_all_rows(self, given: Shape) -> bool:
        """Whether predicting a part of the rows would fail, or give other results."""
        if (trace := self.outline(given).trace) is None:
            return False
        return trace.call.rows != 2 or trace.mixes_rows

    def shapes(self, given: Shape) -> list[Shape]:
        """The shape of one sample of the input, and of each layer's output."""
        return self.outline(given).shapes
