"""What the classifier and the regressor share: the way from a table to a trained ensemble."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from xpnn.backend.dataframes import is_frame
from xpnn.backend.devices import resolve_device, starting_device
from xpnn.checks import named
from xpnn.estimators.classical.columns import has_text_labels
from xpnn.estimators.classical.common import generator, sample_weights
from xpnn.estimators.mlp.inputs import _array as checked_array
from xpnn.estimators.portable import Portable
from xpnn.estimators.tabular import cores, storage
from xpnn.estimators.tabular.cells import Scaling
from xpnn.estimators.tabular.importances import importances
from xpnn.estimators.tabular.recipes import EFFORTS
from xpnn.estimators.tabular.rows import Rows, group_numbers
from xpnn.estimators.tabular.splitting import Split, Task, jobs_for, prepare
from xpnn.estimators.tabular.training import Trained, train
from xpnn.layers.base import BaseLayer
from xpnn.network import Network
from xpnn.tables.coding import Coder, has_names, require_equal_lengths

_BAR_DELAY_SECONDS = 1
_ROWS_FOR_A_GPU = 2000  # with fewer, "auto" would not repay starting one


@contextlib.contextmanager
def _progress(is_shown: bool, members: int) -> Iterator[Callable[[float], Any]]:
    """A bar for a person, which appears only if the work lasts. A log gets nothing."""
    if not (is_shown and ("ipykernel" in sys.modules or sys.stderr.isatty())):
        yield lambda members: None
        return
    from tqdm.auto import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    options: dict[str, Any] = {"delay": _BAR_DELAY_SECONDS, "leave": False, "bar_format": layout}
    with tqdm(desc=f"training {members} members", total=members, **options) as bar:
        yield lambda done: bar.update(min(done, members - bar.n))


@dataclass(eq=False, repr=False)
class BaseTabular(Portable, BaseEstimator, ABC):
    effort: str = "default"
    _: KW_ONLY
    categorical_features: Any = None
    random_state: Any = None
    device: str = "auto"
    verbose: bool = True

    _internals = storage.INTERNALS

    @abstractmethod
    def _targets(self, y: Any, is_first: bool) -> np.ndarray:
        """y as a vector of numbers."""

    def _weights(self, rows: Rows, training: Rows) -> np.ndarray:
        return rows.weights

    @abstractmethod
    def _task(self, training: Rows, y: np.ndarray) -> Task:
        """`y` is that of the training rows, and then of any validation rows."""

    @abstractmethod
    def _combined(self, trained: list[Trained], split: Split) -> BaseLayer:
        """The layer that makes one calibrated answer of the members' outputs."""

    @abstractmethod
    def _answers(self, outputs: np.ndarray) -> np.ndarray:
        """The network's columns by which a feature's importance is measured."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train on a frame, a dict of columns, a list of dicts or an array.

        Each member holds out another fold of the rows, by which it stops and is calibrated. The
        rows of one of `groups` stay together. With `X_val` and `y_val`, those are held out instead.
        """
        effort, device = named("effort", self.effort, EFFORTS), starting_device(self.device)
        if (X_val is None) != (y_val is None):
            raise ValueError("validation rows need both X_val and y_val")
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        for name in ("_network", "feature_names_in_"):
            self.__dict__.pop(name, None)
        random = generator(self.random_state)
        training = self._training_rows(X, y, sample_weight, groups)
        rows = training._replace(weights=self._weights(training, training))
        rows = rows if rows.weights.all() else rows.counted()
        device = resolve_device(self.device) if len(rows.y) >= _ROWS_FOR_A_GPU else device
        held = None if X_val is None else self._validation_rows(X_val, y_val, training)
        task = self._task(rows, rows.y if held is None else np.append(rows.y, held.y))
        front, split = prepare(rows, held, self._coder.sizes, task, effort, random, device)
        jobs = jobs_for(split, task, effort)
        with _progress(self.verbose, len(jobs)) as report:
            trained = train(split.data, jobs, device, report)
        net = Network([front, self._combined(trained, split)], device=self.device)

        def answers(cells: np.ndarray) -> np.ndarray:
            return self._answers(cores.predict(net, cells))

        places, width = self._coder.places, self._coder.width
        self.feature_importances_ = importances(answers, rows.x, places, width, random)
        self._network = net
        return self

    def _training_rows(self, X: Any, y: Any, weights: Any, groups: Any) -> Rows:
        """Learns how to read such a table."""
        X = X if has_names(X) else checked_array(self, X, reset=True)
        y = self._targets(y, is_first=True)
        weights = sample_weights(weights, len(y))
        weights = np.ones(len(y)) if weights is None else weights
        is_kept = weights > 0
        matrix, self._coder = Coder.fit(X, self.categorical_features, is_kept)
        self.n_features_in_ = self._coder.width
        if self._coder.names and (not is_frame(X) or has_text_labels(X)):
            self.feature_names_in_ = np.array(self._coder.names, object)
        rows = Rows(matrix, y[is_kept], weights[is_kept], group_numbers(groups, is_kept)).counted()
        self._scaling = Scaling.fit(rows.x, matrix.shape[1] - len(self._coder.sizes))
        return rows._replace(x=self._scaling.cells(rows.x))

    def _validation_rows(self, X: Any, y: Any, training: Rows) -> Rows:
        try:
            cells, targets = self._cells(X), self._targets(y, is_first=False)
            require_equal_lengths(len(cells), len(targets))
        except ValueError as error:
            raise ValueError(f"in X_val and y_val: {error}") from error
        rows = Rows(cells, targets, np.ones(len(targets)))
        return rows._replace(weights=self._weights(rows, training))

    def _cells(self, X: Any) -> np.ndarray:
        X = X if has_names(X) else checked_array(self, X, reset=False)
        return self._scaling.cells(self._coder.transform(X))

    def _outputs(self, X: Any) -> np.ndarray:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first")
        return cores.predict(self._network, self._cells(X))

    def _describe(self) -> dict[str, Any]:
        return storage.describe(self.__dict__)

    def _restore(self, form: dict[str, Any]) -> None:
        self.__dict__.update(storage.restore(form, self.device))

    def _require_sound(self) -> None:
        storage.require_sound(self)

    def _to_onnx(self) -> bytes:
        from xpnn.estimators.tabular.export import to_onnx

        return to_onnx(self)

    def __sklearn_is_fitted__(self) -> bool:
        return "_network" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags
