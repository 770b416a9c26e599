"""What the classifier and the regressor share."""

import math
import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from xpnn.caller import warn
from xpnn.data.validation import require_finite
from xpnn.errors import DivergenceError
from xpnn.estimators.classical.common import on_host, sample_weights
from xpnn.estimators.mlp import storage
from xpnn.estimators.mlp.following import follow_rows
from xpnn.estimators.mlp.inputs import first_features, is_as_encoded, later_features, more_features
from xpnn.estimators.mlp.lbfgs import run_lbfgs
from xpnn.estimators.mlp.model import ScaledModel, can_unbend, glorot_weights
from xpnn.estimators.mlp.objective import Objective, Rows
from xpnn.estimators.mlp.raw import RawView, held_inputs, input_sensitivities, raw_network
from xpnn.estimators.mlp.scalers import InputScaler, TargetScaler
from xpnn.estimators.mlp.settings import ACTIVATIONS, Settings, check_settings, hidden_sizes
from xpnn.estimators.mlp.stochastic import Pace, StochasticRun
from xpnn.estimators.portable import Portable
from xpnn.network import Network

if TYPE_CHECKING:
    from xpnn.tables.encoder import TableEncoder


class Data(NamedTuple):
    """Checked, but not scaled. `y` is a matrix of numbers."""

    x: Any
    y: np.ndarray
    weights: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Data":
        return Data(
            self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows]
        )


def is_stochastic(mlp: Settings) -> bool:
    if mlp.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd'; lbfgs is not stochastic")
    return True


def _raw_list(name: str) -> Any:
    def read(mlp: "BaseMLP") -> list[np.ndarray]:
        if mlp._model is not None and not mlp._view.lists:
            mlp._view.show(mlp._model)
        if "_view" not in vars(mlp) or name not in mlp._view.lists:
            raise AttributeError(f"this {type(mlp).__name__} has no {name} until it is fitted")
        return mlp._view.lists[name]

    def write(mlp: "BaseMLP", arrays: Any) -> None:
        if mlp._model is not None:
            read(mlp)
        elif "_view" not in vars(mlp):
            mlp._view = RawView()
        mlp._view.lists[name] = arrays

    return property(read, write, doc="One array a layer, for raw input. Edits take effect.")


class BaseMLP(Portable, Settings, BaseEstimator, ABC):
    _internals = storage.INTERNALS
    _model: ScaledModel | None = None
    _encoder: "TableEncoder | None" = None
    _view: RawView
    n_iter_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: Any
    # These four are None where nothing is validated.
    validation_scores_: Any
    validation_loss_curve_: Any
    best_validation_score_: Any
    best_validation_loss_: Any

    coefs_ = _raw_list("coefs_")
    intercepts_ = _raw_list("intercepts_")

    @abstractmethod
    def _targets(self, y: Any, is_first: bool, must_match: bool) -> np.ndarray:
        """y as a matrix of numbers."""

    @abstractmethod
    def _head(self, y: np.ndarray | None) -> tuple[Objective, int]:
        """The loss, and the number of outputs."""

    @abstractmethod
    def _score_outputs(self, output: np.ndarray, y: np.ndarray) -> float:
        """`score`, from the network's outputs and the `y` of `Rows`."""

    def _target_scaler(self, data: Data, objective: Objective) -> TargetScaler | None:
        return None

    def _class_weights(self, data: Data, is_stream: bool) -> np.ndarray | None:
        """For each class number."""
        return None

    def _strata(self, y: np.ndarray, is_whole: bool) -> np.ndarray | None:
        return None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train. `X_val` and `y_val` are scored after each epoch, in place of a share of X."""
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("validation rows need both X_val and y_val")
        if X_val is not None and self.solver == "lbfgs":
            raise ValueError("X_val needs solver='adam' or 'sgd': L-BFGS has no epochs to score")
        check_settings(self)
        if not self.warm_start:
            self._forget()
        validation = None if X_val is None else (X_val, y_val, sample_weight_val)
        return self._train(X, y, sample_weight, validation, is_stream=False)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        check_settings(self)
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        return self._train(X, y, sample_weight, None, is_stream=True)

    def _forget(self) -> None:
        for name in list(vars(self)):
            if name in ("_model", "_encoder", "_view") or (name[-1] == "_" and name[0] != "_"):
                delattr(self, name)

    def _train(self, X: Any, y: Any, weights: Any, validation: Any, is_stream: bool) -> Self:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        is_first = self._model is None
        encoder: TableEncoder | None
        if is_first:
            x, encoder = first_features(self, X, is_stream)
        else:
            x, encoder = more_features(self, X, self._encoder)
        data = _checked(x, self._targets(on_host(y), is_first, must_match=not is_stream), weights)
        encoder = encoder and encoder.weighted(self._encoder, data.x, data.weights)
        random = check_random_state(self.random_state) if is_first or not is_stream else None
        model = self._begin(data, random, is_stream) if is_first else self._resume(data, random)
        self._encoder, model.is_settled = encoder, model.is_settled or not is_stream
        try:
            if is_first and model.inputs is not None and model.inputs.flat_columns:
                self._warn_of_flat_columns(model.inputs.flat_columns)
            self._solve(model, data, validation, is_stream)
        except Exception as error:
            epoch = None if self.solver == "lbfgs" else len(getattr(self, "loss_curve_", ())) + 1
            if is_first:
                self._forget()
            if isinstance(error, DivergenceError):
                raise ValueError(self._divergence(epoch)) from error
            raise
        finally:
            if self._model is not None and self._view.lists:
                self._view.show(model)
        return self

    def _warn_of_flat_columns(self, columns: tuple[int, ...]) -> None:
        names = self.encoded_feature_names_[list(columns)].tolist()
        warn(
            f"Far values flatten the rest of columns {names}, "
            "since a linear model's scaling is not bent. If they are typos or codes for a "
            "missing value, replace them with NaN; or use a hidden layer with an activation."
        )

    def _divergence(self, epoch: int | None) -> str:
        """Where the data is not scaled, it has the words that scikit-learn's users look for."""
        causes = (
            []
            if epoch is None
            else [f"learning_rate_init is too high at {self.learning_rate_init}."]
        )
        if epoch is None or not self.scale:
            causes.append("The input data may contain large values and need to be preprocessed.")
        when = "at its start" if epoch is None else f"in epoch {epoch}"
        found = "Solver produced non-finite parameter weights."
        return f"Training diverged {when}. {found} {' Or '.join(causes[::-1])}"

    def _begin(self, data: Data, random: Any, is_stream: bool) -> ScaledModel:
        objective, outputs = self._head(data.y)
        sizes = [data.x.shape[1], *hidden_sizes(self), outputs]
        dtype = np.dtype(np.float32 if data.x.dtype == np.float32 else np.float64)
        weights = glorot_weights(sizes, self.activation, random)
        inputs = targets = None
        if self.scale and not self.__sklearn_is_fitted__():  # given weights are trained as they are
            bends = can_unbend(ACTIVATIONS[self.activation], sizes)
            inputs = InputScaler.first(data.x, data.weights, dtype, bends)
            targets = self._target_scaler(data, objective)
        model = ScaledModel(weights, self, objective, (inputs, targets), dtype, _seed(random))
        model.ignore_constant_columns()
        if not self.__sklearn_is_fitted__():
            self._view = RawView()
        self._view.pass_on_edits(model)
        self._adopt(model)
        return model

    def _adopt(self, model: ScaledModel) -> None:
        self._model, self._pace = model, Pace()
        self._fixed = hidden_sizes(self), self.scale
        self.n_layers_, self.n_outputs_ = len(model.sizes), model.sizes[-1]
        self.out_activation_ = model.objective.out_activation
        self.t_ = 0

    def _resume(self, data: Data, random: Any) -> ScaledModel:
        model, (objective, outputs) = self._fitted_model(), self._head(data.y)
        if outputs != model.sizes[-1]:
            raise ValueError(f"y has {outputs} columns, but had {model.sizes[-1]} before")
        sizes = hidden_sizes(self)
        for name, has_changed in (
            ("hidden_layer_sizes", sizes not in (self._fixed[0], model.sizes[1:-1])),
            ("scale", self.scale != self._fixed[1]),
            ("loss", objective.out_activation != model.objective.out_activation),
        ):
            if has_changed:
                raise ValueError(
                    f"training cannot go on with this change of {name}; "
                    "call fit with warm_start=False to start again"
                )
        if isinstance(data.x, np.ndarray):  # before it can reach the scaling
            require_finite(data.x, "X", model.dtype)
        model.follow(self, objective)
        if more := data.x.shape[1] - model.sizes[0]:
            model.append_inputs(more)
        follow_rows(model, self, *data)
        if random is not None:
            model.restart(_seed(random))
        return model

    def _solve(self, model: ScaledModel, data: Data, validation: Any, is_stream: bool) -> None:
        class_weights = self._class_weights(data, is_stream)
        if self.solver == "lbfgs":
            self.n_iter_, self.loss_ = run_lbfgs(self, model, _rows(model, data, class_weights))
            return
        held_out = None
        if validation is not None:
            x, y, weights = validation
            x = later_features(self, x, self._encoder)
            held_out = _checked(
                x, self._targets(on_host(y), is_first=False, must_match=False), weights
            )
            if held_out.y.shape[1] != data.y.shape[1]:
                raise ValueError(f"y_val must have {data.y.shape[1]} columns, as y does")
        elif self.early_stopping:
            data, held_out = self._split(data, class_weights, model.seed)
        if not is_stream or not hasattr(self, "loss_curve_"):
            self._open_curves(validates=held_out is not None)
        rows = _rows(model, data, class_weights, is_stream)
        scored = None if held_out is None else _rows(model, held_out, class_weights)
        run = StochasticRun(self, model, self._pace, rows, scored)
        if not run.run(1 if is_stream else self.max_iter) and not is_stream:
            warnings.warn(
                f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached and the "
                "optimization hasn't converged yet.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _open_curves(self, validates: bool) -> None:
        """A warm start adds to the curves. Its data may be new, so no earlier best loss counts."""
        self._pace = Pace()
        self.loss_curve_ = getattr(self, "loss_curve_", [])
        self.best_loss_ = None if self.early_stopping else math.inf
        if validates:
            self.validation_scores_ = getattr(self, "validation_scores_", None) or []
            self.validation_loss_curve_ = getattr(self, "validation_loss_curve_", None) or []
            self.best_validation_score_ = max([-math.inf, *self.validation_scores_])
            self.best_validation_loss_ = math.inf
        else:
            self.validation_scores_ = self.validation_loss_curve_ = None
            self.best_validation_score_ = self.best_validation_loss_ = None

    def _split(self, data: Data, class_weights: np.ndarray | None, seed: int) -> tuple[Data, Data]:
        """By the model's own seed, so that a warm start never validates on rows it has learnt."""
        counts = np.ones(len(data.y), bool) if data.weights is None else data.weights > 0
        if class_weights is not None:
            counts &= class_weights[data.y[:, 0]] > 0
        rows = np.flatnonzero(counts)  # bagging gives many a weight of zero
        kept, held = train_test_split(
            rows,
            test_size=self.validation_fraction,
            random_state=seed,
            stratify=self._strata(data.y[rows], is_whole=bool(counts.all())),
        )
        if len(held) < 2:
            raise ValueError(
                "The validation set is too small. Raise validation_fraction, or pass X_val."
            )
        return data.take(np.sort(kept)), data.take(held)

    def _fitted_model(self) -> ScaledModel:
        model = self._model
        if model is None:
            check_is_fitted(self)
            weights = self._view.weights()  # assigned by hand, with no fit
            objective, dtype = self._head(None)[0], np.dtype(np.float64)
            model = ScaledModel(weights, self, objective, (None, None), dtype, 0)
            self.n_features_in_ = model.sizes[0]
            self._adopt(model)
        self._view.pass_on_edits(model)
        return model

    def _outputs(self, X: Any) -> np.ndarray:
        model = self._fitted_model()
        if is_as_encoded(self, X, self._encoder):
            try:
                return model.outputs(X, self._name)
            except ValueError:  # the engine has found a gap, with no pass of its own over X
                pass
        return model.outputs(later_features(self, X, self._encoder), self._name)

    def _name(self, column: int) -> str:
        if self._encoder is not None:
            return self._encoder.name(column)
        names = getattr(self, "feature_names_in_", None)
        return f"x{column}" if names is None else names[column]

    def hidden_activations(self, X: Any) -> list[np.ndarray]:
        """Each hidden layer's output, with a row a sample."""
        return self._fitted_model().hidden(later_features(self, X, self._encoder), self._name)

    def encode(self, X: Any) -> Any:
        """X as the matrix of raw numbers that `network_` takes."""
        check_is_fitted(self)
        return later_features(self, X, self._encoder)

    def held_inputs(self, X: Any) -> np.ndarray:
        """`encode(X)` with its far values drawn in: the dense matrix that `coefs_` applies to."""
        return held_inputs(self._fitted_model(), self.encode(X))

    @property
    def encoded_feature_names_(self) -> np.ndarray:
        """The name of each column of `encode(X)`."""
        return np.array(list(map(self._name, range(self._fitted_model().sizes[0]))), object)

    @property
    def input_bounds_(self) -> np.ndarray | None:
        """Two rows: `encode(X)` clipped to them is `held_inputs(X)`. None if nothing is scaled."""
        scaling = self._fitted_model().scaling
        if scaling is not None and len(scaling.slopes) > 1:
            raise AttributeError(
                "this model bends the scaling of a column, so no input_bounds_ describe it: "
                "apply coefs_ to mlp.held_inputs(X), not to a clipped mlp.encode(X)"
            )
        return None if scaling is None else scaling.bounds

    @property
    def feature_importances_(self) -> np.ndarray:
        """A share for each column of X, by the weights on its values, categories and gaps."""
        squares = input_sensitivities(self._fitted_model())
        if (encoder := self._encoder) is not None:
            places = [*encoder.schema.numeric, *(place for place, _ in encoder.indicators)]
            squares = np.bincount(places, squares, self.n_features_in_)
        sizes = np.sqrt(squares)
        return sizes / (sizes.sum() or 1)

    @property
    def network_(self) -> Network:
        """A new `Network` with the fitted weights, which takes `encode(X)`."""
        model = self._fitted_model()
        has_names = hasattr(self, "feature_names_in_")
        return raw_network(model, self.encoded_feature_names_.tolist() if has_names else None)

    def _describe(self) -> dict[str, Any]:
        return storage.describe(self.__dict__)

    def _restore(self, form: dict[str, Any]) -> None:
        self.__dict__.update(storage.restore(form))

    @classmethod
    def _placed(cls, state: dict[str, Any], device: str) -> dict[str, Any]:
        return storage.placed(super()._placed(state, device), device)

    def _require_sound(self) -> None:
        check_settings(self)
        storage.require_sound(self, self._fitted_model())

    def _to_onnx(self) -> bytes:
        from xpnn.estimators.mlp.export import to_onnx

        return to_onnx(self)

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None or ("_view" in vars(self) and self._view.is_complete)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _seed(random: np.random.RandomState) -> int:
    return int(random.randint(2**31 - 1))


def _checked(x: Any, y: np.ndarray, weights: Any) -> Data:
    if x.shape[0] != len(y):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {[x.shape[0], len(y)]}"
        )
    return Data(x, y, sample_weights(weights, len(y)))


def _rows(
    model: ScaledModel, data: Data, class_weights: np.ndarray | None, is_stream: bool = False
) -> Rows:
    y, scaling = np.empty((len(data.y), data.y.shape[1] + 1), model.dtype), model.targets
    y[:, :-1] = data.y if scaling is None else (data.y - scaling.centre) / scaling.spread
    weights = given = np.ones(1) if data.weights is None else data.weights
    if class_weights is not None:
        weights = given * class_weights[data.y[:, 0]]
    # A batch of a stream may hold one class alone, whose weight must still count.
    unit = float((given if is_stream else weights).mean())
    if unit == 0:
        raise ValueError("every training row, or every validation row, has a weight of zero")
    y[:, -1] = weights / unit
    return Rows(data.x, y, unit)
