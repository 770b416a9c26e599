"""The network that an estimator trains. It scales its own input, a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from xpnn.backend.arrays import Array, beside, to_host
from xpnn.backend.cpu.sparse import sparse_affine
from xpnn.backend.devices import working_on
from xpnn.backend.operations import Value
from xpnn.backend.ops import Ops
from xpnn.estimators.mlp.objective import Objective
from xpnn.estimators.mlp.scaling import Scaling, subtract_sparse
from xpnn.estimators.mlp.settings import ACTIVATIONS, Settings
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import Backward, BaseLayer, FusedLayer
from xpnn.layers.dense import FCLayer, affine
from xpnn.layers.dropout import Dropout
from xpnn.network import Network
from xpnn.parameter import Parameter
from xpnn_kernels.formulas.estimators import clip_and_standardise, standardise

Weights: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Each dense layer's matrix and bias."""

# Below this share of stored values, a sparse product beats a dense one.
_SPARSE_ENOUGH, _SPARSE_ENOUGH_TO_PREDICT = 0.02, 0.1
# And below this share of scaled values that are not zero, the engine gains by skipping the zeros.
_THIN_ENOUGH = 0.15
_LARGEST_FOLDED_OFFSET = 10  # in spreads


class Standardise(FusedLayer):
    """Only ever a first layer, so nothing reads the gradient of its input."""

    def __init__(self, scaling: Scaling, dtype: np.dtype) -> None:
        arrays = {"centre": scaling.centre, "gain": 1 / scaling.spread}
        if scaling.bounds is not None:
            largest = np.finfo(dtype).max
            arrays["low"], arrays["high"] = np.clip(scaling.bounds, -largest, largest)
        for name, array in arrays.items():
            self._parameters[name] = Parameter(array.shape, trainable=False)
            setattr(self, name, array)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        formula = clip_and_standardise if "low" in self._parameters else standardise
        return ops.map(formula, x, *map(ops.read, self._parameters.values())), lambda error: error


class ThinFCLayer(FCLayer):
    """For an input that is mostly zeros."""

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        return affine(ops, x, self._parameters["weights"], self._parameters["bias"], is_thin=True)


def _host_copy(array: Array) -> np.ndarray:
    return np.array(to_host(array))


def dense_layer(matrix: np.ndarray, bias: np.ndarray, is_thin: bool = False) -> FCLayer:
    layer = (ThinFCLayer if is_thin else FCLayer)(*matrix.shape)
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


class ScaledModel:
    """Its weights map scaled inputs to scaled outputs, before the output's activation."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        objective: Objective,
        scalings: tuple[Scaling | None, Scaling | None],
        dtype: np.dtype,
        seed: int,
        density: float = 1.0,
    ) -> None:
        self._is_thin = density < _THIN_ENOUGH
        self.objective, self.dtype, self.seed = objective, dtype, seed
        self.inputs, self.targets = scalings
        self._front = [] if self.inputs is None else [Standardise(self.inputs, dtype)]
        self.activation, self.dropout = ACTIVATIONS[settings.activation], settings.dropout
        self._device = settings.device
        self.replace_layers(weights)

    def replace_layers(self, weights: Weights) -> None:
        first, *others = weights
        self.dense = [dense_layer(*first, self._is_thin), *(dense_layer(*pair) for pair in others)]
        self.restart(self.seed)

    def restart(self, seed: int) -> None:
        """Forget the optimizer's state, and shuffle by this seed."""
        layers = [*self._front, *self.stack(self.dense)]
        self.net = Network(layers, self.objective, device=self._device, dtype=self.dtype, seed=seed)
        self._tail: Network | None = None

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
            self.net.layers, self._tail = [*self._front, *self.stack(self.dense)], None
        if objective != self.objective:
            self.objective = self.net.loss = objective
        if settings.device != self._device:
            self.net.to(settings.device)
            self._device, self._tail = settings.device, None

    @property
    def sizes(self) -> list[int]:
        return [self.dense[0].in_size, *(layer.out_size for layer in self.dense)]

    def weights(self) -> Weights:
        """A copy, on the host."""
        return [(_host_copy(layer.weights), _host_copy(layer.bias)) for layer in self.dense]

    def set_weights(self, weights: Weights) -> None:
        for layer, (matrix, bias) in zip(self.dense, weights, strict=True):
            self._overwrite(layer.weights, matrix)
            self._overwrite(layer.bias, bias)

    def _overwrite(self, array: Array, values: np.ndarray) -> None:
        """In place, so that the recorded steps stay good."""
        with working_on(self.net.device):
            array[...] = beside(values, array)

    @contextmanager
    def editing(self) -> Iterator[Weights]:
        weights = self.weights()
        yield weights
        self.set_weights(weights)

    def squared_norm(self) -> float:
        # Not BLAS's dot product, whose threads would go on spinning against the engine's.
        matrices = (to_host(layer.weights) for layer in self.dense)
        return sum(float(np.einsum("ij,ij->", matrix, matrix)) for matrix in matrices)

    def ignore_constant_columns(self) -> None:
        """No gradient reaches such an input's weights, which would otherwise stay random."""
        with self.editing() as weights:
            if self.inputs is not None and not self.inputs.rows_to_settle:
                weights[0][0][self.inputs.reach == 0] = 0
            if self.targets is not None and not self.targets.rows_to_settle:
                for array in weights[-1]:
                    array[..., self.targets.reach == 0] = 0

    def make_room_for(self, x: Any, y: np.ndarray) -> None:
        """Widen the scalings for more data. Past the first few rows, this changes no prediction."""
        if self.inputs is not None:
            is_settled = not self.inputs.rows_to_settle
            if (growth := self.inputs.widen(x, self.dtype)) is not None:
                self._overwrite(self._front[0].gain, 1 / self.inputs.spread)
                with self.editing() as weights:
                    weights[0][0][...] *= growth[:, None] if is_settled else 1
        if self.targets is not None:
            is_settled = not self.targets.rows_to_settle
            if (growth := self.targets.widen(y, np.dtype(np.float64))) is not None and is_settled:
                with self.editing() as weights:
                    for array in weights[-1]:
                        array /= growth

    def is_very_sparse(self, x: Any, share: float = _SPARSE_ENOUGH) -> bool:
        """Whether the first layer's products should be sparse. A recorded step's are dense."""
        return (
            type(x) is not np.ndarray
            and x.nnz < share * x.shape[0] * x.shape[1]
            and self.net.device == "cpu"
            and (self.inputs is None or self.inputs.bounds is None)
        )

    def scaled_sparse(self, x: Any, centres: bool = True) -> Any:
        if self.inputs is None:
            return x.astype(self.dtype, copy=False)
        x = subtract_sparse(x, self.inputs.centre) if centres else x
        values = (x.data / self.inputs.spread.take(x.indices)).astype(self.dtype, copy=False)
        return sparse.csr_array((values, x.indices, x.indptr), x.shape)

    def scaled_dense(self, x: Any) -> np.ndarray:
        x = np.asarray(x.toarray() if sparse.issparse(x) else x, self.dtype)
        return self._front[0].forward(x) if self._front else x

    def _first_layer(self, x: Any) -> np.ndarray:
        """Centres go into the bias, unless that would cancel away digits."""
        matrix, bias, folds = self.dense[0].weights, self.dense[0].bias, False
        if self.inputs is not None:
            shifted = self.inputs.shifted
            offsets = self.inputs.centre[shifted] / self.inputs.spread[shifted]
            if folds := bool((np.abs(offsets) < _LARGEST_FOLDED_OFFSET).all()):
                bias = bias - np.einsum("i,ij", offsets, matrix[shifted]).astype(self.dtype)
        return sparse_affine(self.scaled_sparse(x, centres=not folds), matrix, bias)

    def outputs(self, x: Any) -> np.ndarray:
        if not self.is_very_sparse(x, _SPARSE_ENOUGH_TO_PREDICT):
            return self.net.predict(x)
        first = self._first_layer(x)
        if self._tail is None and len(self.dense) > 1:
            self._tail = self._part(self.net.layers[len(self._front) + 1 :])
        return first if self._tail is None else self._tail.predict(first)

    def _part(self, layers: list[BaseLayer]) -> Network:
        return Network(layers, device=self.net.device, dtype=self.dtype, seed=0)

    def hidden(self, x: Any) -> list[np.ndarray]:
        layers = self.net.layers
        return [self._part(layers[: layers.index(end)]).predict(x) for end in self.dense[1:]]
