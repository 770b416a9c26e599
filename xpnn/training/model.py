"""A network's layers and loss, as they stood when its steps were recorded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpnn import revision
from xpnn.backend.arrays import Array, Shape, to_device
from xpnn.backend.devices import array_module, cpu_rounds
from xpnn.backend.recorder import Recorder
from xpnn.backend.views import Value, as_matrix
from xpnn.data.samples import Samples
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import Backward, BaseLayer, FusedLayer, record_chain
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.reshape import Flatten
from xpnn.layers.residual import Residual
from xpnn.layers.tree import frozen_in, is_frozen, parameters_of, reachable, walk
from xpnn.losses import CustomLoss, Loss
from xpnn.training.ending import Ending
from xpnn_kernels.cpu.target import host
from xpnn_kernels.formulas import arithmetic


def calls_python(layers: Sequence[BaseLayer], loss: object) -> bool:
    return isinstance(loss, CustomLoss) or any(layer.runs_in_python for layer in walk(layers))


class _Survey(NamedTuple):
    shapes: list[Shape]
    work: int
    operations: int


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
        self.frozen = frozen_in(layers)
        still = set(parameters_of(self.frozen.values()))
        self.changing = [parameter for parameter in self.parameters if parameter not in still]
        """The parameters that are not frozen, statistics among them."""
        self.ending = Ending(self.layers, loss)
        first = self.layers[0]
        self.restricts_input = first.takes_tokens
        self.checks_input = first.takes_tokens or (
            isinstance(first, FusedLayer) and first.checks_input
        )
        self._surveys: dict[Shape, _Survey] = {}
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
                (id(layer), layer.runs_in_python, is_frozen(layer), layer.fixed_settings()),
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
        if not self.calls_python and self.is_untouched(layers):
            return True
        self.ending.reconsider()
        mark = revision.current
        if self._snapshot(layers) != self._recorded_from:
            return False
        self._revision = mark
        return True

    def gives_probabilities(self, outputs: Array, given: Shape) -> bool:
        """Whether these predictions, for samples of that shape, have had the loss's activation."""
        return self.ending.gives_probabilities(to_device(outputs, self.device), self.shapes(given))

    @property
    def first_dense(self) -> FCLayer | None:
        """The FCLayer that sets the input's width, if one does."""
        shaping = (la for la in self.layers if not isinstance(la, Dropout | ActivationLayer))
        first = next(shaping, None)
        return first if isinstance(first, FCLayer) else None

    def input_shape(self, given: Shape) -> Shape:
        """The shape in which the first layer sees a sample."""
        size, dense = math.prod(given), self.first_dense
        if given[:-1] == (1,) and any(layer.takes_sequences for layer in walk(self.layers)):
            return given
        if given[:-1] in ((), (1,)) or (dense is not None and dense.in_size == size != given[-1]):
            return (size,)  # a number, the textbook's (1, d), or an image for a dense layer
        return given

    def output_shape(self, given: Shape) -> Shape:
        """Of one sample, as the user gets it: the textbook's (n, 1, d) gives (n, 1, k)."""
        first, *_, last = self.shapes(given)
        is_squeezed = given[:-1] == (1,) and len(first) == len(last) == 1
        flattens = any(isinstance(layer, Flatten) for layer in self.layers)
        return (1, *last) if is_squeezed and not flattens else last

    def forward(
        self, ops: Recorder, x: Value, compiled: bool = True
    ) -> tuple[list[Value], list[Backward]]:
        """The input and each layer's output, and each layer's way back."""
        ops.checked_input, ops.frozen = x, self.frozen
        ops.may_round = self.device == "cpu" and cpu_rounds(self.precision, self.dtype)
        ops.lanes = host().lanes(self.dtype) if compiled and self.device == "cpu" else 0
        return record_chain(ops, self.layers, x)

    def record_faults(self, ops: Recorder, values: list[Value]) -> Array:
        """A table that is all zeros if the input, the first of `forward`'s values, is finite.

        NaN or infinity in a row spoils every output of a dense layer, so one of those can tell.
        """
        is_dense = type(self.layers[0]) is FCLayer
        witness = (
            as_matrix(values[1])[:, :1] if is_dense else values[0].reshape(values[0].shape[0], -1)
        )
        table, faults = ops.results((witness.shape[0], 1))
        ops.map(arithmetic.nan_unless_finite, witness, out=[faults])
        return table

    def _survey(self, given: Shape) -> _Survey:
        if (survey := self._surveys.get(given)) is None:
            ops = Recorder(array_module(self.device), self.dtype, training=False)
            values, _ = self.forward(ops, ops.empty((1, *self.input_shape(given))), compiled=False)
            work = sum(operation.work for operation in ops.operations)
            shapes = [value.shape[1:] for value in values]
            survey = self._surveys[given] = _Survey(shapes, work, len(ops.operations))
        return survey

    def shapes(self, given: Shape) -> list[Shape]:
        """The shape of one sample of the input, and of each layer's output."""
        return self._survey(given).shapes

    def work(self, given: Shape) -> int:
        """About how many multiply-adds it takes to predict one sample."""
        return self._survey(given).work

    def operations(self, given: Shape) -> int:
        """How many a prediction is made of."""
        return self._survey(given).operations

    def check_inputs(self, samples: Samples) -> None:
        dense = self.first_dense if samples.x_shape == () else None
        if dense is not None and dense.in_size == len(samples) > 1:
            raise ValueError(
                f"x has shape ({len(samples)},), which is {len(samples)} samples of one input, but "
                f"layer {self.layers.index(dense)}, {dense!r}, expected {dense.in_size} inputs a "
                "sample; for one sample, pass x[None]"
            )
        self.shapes(samples.x_shape)
        if self.checks_input and isinstance(first := self.layers[0], FusedLayer):
            try:
                first.check_input(samples.x)
            except ValueError as error:
                shape = (len(samples), *samples.x_shape)
                raise ValueError(
                    f"layer 0, {first!r}, cannot take x of shape {shape}: {error}"
                ) from None

    def check_inputs_and_targets(self, samples: Samples) -> None:
        assert self.loss is not None
        self.check_inputs(samples)
        self.ending.check(self.shapes(samples.x_shape))
        self.loss.check_targets(samples.y, samples.y_shape, self.shapes(samples.x_shape)[-1])
