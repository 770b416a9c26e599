"""The network that an estimator trains. It scales its own input, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from xpnn.backend.arrays import Array, beside, to_host
from xpnn.backend.devices import working_on
from xpnn.estimators.mlp.front import (
    FlaggingRescale,
    QuietRescale,
    far_rows,
    is_within,
    layer_arrays,
    scaling_layer,
)
from xpnn.estimators.mlp.objective import Objective
from xpnn.estimators.mlp.scalers import InputScaler, TargetScaler
from xpnn.estimators.mlp.scaling import Scaling, subtract_sparse
from xpnn.estimators.mlp.settings import ACTIVATIONS, Settings
from xpnn.estimators.mlp.sparse_rows import Scaled, SparseScaler, tidied
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.rescale import warn_of_far_values
from xpnn.network import Network
from xpnn.parameter import aligned_copy
from xpnn_kernels.cpu.records import FAR, OUTSIDE_CORE

Weights: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Each dense layer's matrix and bias."""

Names: TypeAlias = Callable[[int], object]
"""Gives the name of a column of the input, if a warning needs it."""


def _host_copy(array: Array) -> np.ndarray:
    return np.array(to_host(array))


def _sum_of_squares(array: Array) -> float:
    """BLAS takes threads for a long one, which would go on spinning against the engine's."""
    flat = to_host(array).reshape(-1)
    return float(np.vdot(flat, flat) if len(flat) < 10_000 else np.einsum("i,i", flat, flat))


def _resized(array: Array, shape: tuple[int, ...]) -> np.ndarray:
    resized = np.zeros(shape, array.dtype)
    shared = tuple(map(slice, np.minimum(array.shape, shape)))
    resized[shared] = to_host(array)[shared]
    return aligned_copy(resized)


def dense_layer(matrix: np.ndarray, bias: np.ndarray) -> FCLayer:
    layer = FCLayer(*matrix.shape)
    layer.weights, layer.bias = matrix, bias
    return layer


def glorot_weights(sizes: Sequence[int], activation: str, random: np.random.RandomState) -> Weights:
    """The same draws as scikit-learn's, so that a seed gives the same start."""
    weights = []
    for shape in pairwise(sizes):
        bound = np.sqrt((2 if ACTIVATIONS[activation] == "sigmoid" else 6) / sum(shape))
        matrix = random.uniform(-bound, bound, shape)
        weights.append((matrix, random.uniform(-bound, bound, shape[1])))
    return weights


def can_unbend(activation: str | None, sizes: Sequence[int]) -> bool:
    """A linear model could not follow a straight relation through a bent scaling."""
    return activation is not None and len(sizes) > 2


class ScaledModel:
    """Its weights map scaled inputs to scaled outputs, before the output's activation."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        objective: Objective,
        scalers: tuple[InputScaler | None, TargetScaler | None],
        dtype: np.dtype,
        seed: int,
    ) -> None:
        self.is_settled = False
        """Whether `fit` has trained it, and so on a whole data set."""
        self.objective, self.dtype, self.seed = objective, dtype, seed
        self.inputs, self.targets = scalers
        self._front = self._new_front()
        self.activation, self.dropout = ACTIVATIONS[settings.activation], settings.dropout
        self._device = settings.device
        self.replace_layers(weights)

    @property
    def scaling(self) -> Scaling | None:
        return None if self.inputs is None else self.inputs.scaling

    @property
    def bends(self) -> bool:
        return can_unbend(self.activation, self.sizes)

    def _new_front(self) -> list[FlaggingRescale]:
        if self.scaling is None:
            return []
        front = scaling_layer(FlaggingRescale, self.scaling, self.dtype)
        front.trainable = False  # so that the optimizer keeps no arrays for it
        return [front]

    def replace_layers(self, weights: Weights) -> None:
        self.dense = [dense_layer(*pair) for pair in weights]
        self.restart(self.seed)

    def restart(self, seed: int) -> None:
        """Forget the optimizer's state, and shuffle by this seed."""
        layers = [*self._front, *self.stack(self.dense)]
        self.net = Network(layers, self.objective, device=self._device, dtype=self.dtype, seed=seed)
        self._forget_parts()

    def _forget_parts(self) -> None:
        self._unflagged: Network | None = None
        self._sparse_scaler: SparseScaler | None = None
        self._unscaled: Network | None = None
        self._shifted_at: int | None = None
        """The step at which that one's first bias was set, unless there was an edit since."""

    def stack(self, dense: Sequence[FCLayer]) -> list[BaseLayer]:
        """These layers, with activations and dropout between them."""
        layers: list[BaseLayer] = []
        for layer in dense[:-1]:
            layers.append(layer)
            layers += [ActivationLayer(self.activation)] if self.activation else []
            layers += [Dropout(self.dropout)] if self.dropout else []
        return [*layers, dense[-1]]

    def follow(self, settings: Settings, objective: Objective) -> None:
        """Take up changed settings, and keep the optimizer's state."""
        between = ACTIVATIONS[settings.activation], settings.dropout
        if between != (self.activation, self.dropout):
            self.activation, self.dropout = between
            self.net.layers = [*self._front, *self.stack(self.dense)]
            self._forget_parts()
        if objective != self.objective:
            self.objective = self.net.loss = objective
            self._forget_parts()
        if settings.device != self._device:
            self.net.to(settings.device)
            self._device = settings.device
            self._forget_parts()

    @property
    def sizes(self) -> list[int]:
        return [self.dense[0].in_size, *(layer.out_size for layer in self.dense)]

    def _arrays(self) -> list[list[Array]]:
        return [[one.value for one in layer._parameters.values()] for layer in self.dense]

    def weights(self) -> Weights:
        """A copy, on the host."""
        return [(_host_copy(matrix), _host_copy(bias)) for matrix, bias in self._arrays()]

    def set_weights(self, weights: Weights) -> None:
        for arrays, given in zip(self._arrays(), weights, strict=True):
            for array, values in zip(arrays, given, strict=True):
                self._overwrite(array, values)

    def _overwrite(self, array: Array, values: np.ndarray) -> None:
        """In place, so that the recorded steps stay good."""
        with self.changing_weights():
            array[...] = beside(values, array)

    def changing_weights(self) -> AbstractContextManager[Any]:
        """Around any write to the weights that is not a step, so that nothing goes stale."""
        self._shifted_at = None
        return working_on(self.net.device)

    @contextmanager
    def editing(self) -> Iterator[Weights]:
        weights = self.weights()
        yield weights
        self.set_weights(weights)

    def squared_norm(self) -> float:
        return sum([_sum_of_squares(layer._parameters["weights"].value) for layer in self.dense])

    def ignore_constant_columns(self) -> None:
        """No gradient reaches such an input's weights, which would otherwise stay random."""
        with self.editing() as weights:
            if self.scaling is not None:
                weights[0][0][self.scaling.is_constant] = 0
            if self.targets is not None:
                for array in weights[-1]:
                    array[..., self.targets.is_constant] = 0

    def take_up_scaling(self) -> None:
        """After a change in the scaling of the input."""
        assert self.scaling is not None
        (front,) = self._front
        if front.slopes.shape != self.scaling.slopes.shape:
            self._swap(self._new_front(), self.dense[0])
            return
        for name, array in layer_arrays(self.scaling, self.dtype).items():
            self._overwrite(getattr(front, name), array)
        self._unflagged = None

    def append_inputs(self, count: int) -> None:
        """Columns that were zero in all the rows so far. No prediction changes."""
        matrix, bias = self.weights()[0]
        first = dense_layer(np.pad(matrix, ((0, count), (0, 0))), bias)
        if self.inputs is not None:
            self.inputs.append_zeros(count, self.dtype)
        self._swap(self._new_front(), first)

    def _swap(self, front: list[FlaggingRescale], first: FCLayer) -> None:
        """Put in layers of other shapes. The optimizer's state is kept, and is zero where new."""
        heirs = {
            parameter: new.named_parameters()[name]
            for old, new in zip([*self._front, self.dense[0]], [*front, first], strict=True)
            for name, parameter in old.named_parameters().items()
        }
        state, slots = self.net._state, {}
        for parameter, arrays in state.slots.items():
            heir = heirs.get(parameter, parameter)
            slots[heir] = [_resized(array, heir.shape) for array in arrays]
        self._front, self.dense[0], state.slots = front, first, slots
        self.net.layers = [*front, *self.stack(self.dense)]
        self._forget_parts()
        self.net.to(self._device)

    def _scaled(self, x: Any, scaling: Scaling) -> Scaled:
        if self._sparse_scaler is None or self._sparse_scaler.scaling is not scaling:
            self._sparse_scaler = SparseScaler(scaling, self.dtype)
        return self._sparse_scaler(x)

    def for_training(self, x: Any) -> Any:
        """As `net` takes it: sparse rows are scaled beforehand, so that they stay sparse."""
        if (scaling := self.scaling) is None or not sparse.issparse(x):
            return x
        stored = self._scaled(tidied(x), scaling).x
        return subtract_sparse(stored, -scaling.of_zero.astype(self.dtype))

    def outputs(self, x: Any, names: Names | None = None) -> np.ndarray:
        """With `names`, it warns of far values."""
        if type(x) is not np.ndarray:
            return self._sparse_outputs(x, names)
        output = self.net.predict(x)
        if (scaling := self.scaling) is None:
            return output
        witness, columns = (
            output.item(0) if len(output) == 1 else output[:, 0].max(),
            scaling.outlying,
        )
        if is_flagged := witness != witness:
            rows = np.flatnonzero(np.isnan(output[:, 0]))
            far = x[rows]
            output[rows] = self._held(self._without_flags().predict(far))
            self.warn_of_far_values(x if len(columns) else far, names)
        if len(columns) and len(rows := far_rows(some := x[:, columns], scaling.core[:, columns])):
            output[rows] = self._held(output[rows])
            if not is_flagged and not is_within(some, scaling.limits[:, columns]):
                self.warn_of_far_values(x, names)
        return output

    @property
    def output_bounds(self) -> np.ndarray | None:
        """For a row with a far value."""
        if self.targets is None or self.targets.seen is None:
            return None
        return self.targets.bounds(is_logarithm=self.objective.out_activation == "exp")

    def _held(self, outputs: np.ndarray) -> np.ndarray:
        bounds = self.output_bounds
        return outputs if bounds is None else np.clip(outputs, *bounds)

    def _without_flags(self) -> Network:
        if self.scaling is None:
            return self.net
        if self._unflagged is None:
            front = scaling_layer(QuietRescale, self.scaling, self.dtype)
            self._unflagged = self._part([front, *self.net.layers[1:]])
        return self._unflagged

    def _for_stored_values(self) -> Network:
        """It has no scaling, and its first bias has taken in what a row of zeros adds."""
        first, scaling = self.dense[0], self.scaling
        if self._unscaled is None:
            twin = FCLayer(first.in_size, first.out_size)
            twin._parameters["weights"] = first._parameters["weights"]
            self._unscaled = self._part([twin, *self.net.layers[len(self._front) + 1 :]])
        if self._shifted_at != (step := self.net.steps_done):
            with working_on(self.net.device):
                matrix, bias = to_host(first.weights), to_host(first.bias)
                # Zero times a weight that is not finite is NaN, which no sparse row may hide.
                zeros = np.zeros(len(matrix)) if scaling is None else scaling.of_zero
                bias = bias + np.einsum("i,ij", zeros, matrix)
                self._unscaled.layers[0].bias, self._shifted_at = bias, step
        return self._unscaled

    def _sparse_outputs(self, x: Any, names: Names | None) -> np.ndarray:
        if (scaling := self.scaling) is None:
            return self._for_stored_values().predict(x)
        scaled = self._scaled(x := tidied(x), scaling)
        output = self._for_stored_values().predict(scaled.x)
        # Unless a zero can be far too, the marked values are all that need another look.
        if len(scaling.far_zeros) or scaled.every_mark & FAR:
            self.warn_of_far_values(x if len(scaling.far_zeros) else scaled.marked(FAR, x), names)
        if self.targets is not None and (scaling.is_zero_far or scaled.every_mark & OUTSIDE_CORE):
            rows = far_rows(x, scaling.core) if scaling.is_zero_far else scaled.rows(OUTSIDE_CORE)
            output[rows] = self._held(output[rows])
        return output

    def warn_of_far_values(self, x: Any, names: Names | None) -> None:
        if names is not None and self.scaling is not None:
            warn_of_far_values(x, self.scaling.limits, names, self.scaling.far_zeros)

    def _part(self, layers: list[BaseLayer]) -> Network:
        return Network(layers, self.objective, device=self.net.device, dtype=self.dtype, seed=0)

    def hidden(self, x: Any, names: Names) -> list[np.ndarray]:
        layers = self._without_flags().layers
        self.warn_of_far_values(x, names)
        return [self._part(layers[: layers.index(end)]).predict(x) for end in self.dense[1:]]
