"""Small calls that come often, where checking and binding the data would be most of the cost.

A shortcut is a compiled call that stays bound to arrays of its own, and copies a batch into them.
It answers None to anything unusual, which the general path in `calls.py` then deals with.
"""

import math
import sys
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xpnn.backend.arrays import is_sparse
from xpnn.backend.threads import thread_limit
from xpnn.data.fields import Packed
from xpnn.data.samples import Samples
from xpnn.layers.base import FusedLayer
from xpnn.optimizers import resolve_optimizer
from xpnn.runtime.carrying import State
from xpnn.runtime.compiled import CompiledCall, Signature
from xpnn.runtime.runner import Runner
from xpnn.runtime.sparse_prediction import SparsePrediction

_CALLS_BEFORE_RECORDING = 3
_SHAPES_COUNTED = 32
_MOST_WORK = 2_000_000  # multiply-adds in a prediction; more is worth a second thread
_MOST_COPIED_BYTES = 80_000  # BLAS takes threads for a longer product of float64
_EXACT_SQUARES = 2.0**48  # whole numbers up to its root are exact in float32


def _key(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.shape, value.dtype
    if type(value) is dict:
        return tuple([(name, _key(part)) for name, part in value.items()])
    return None if value is None else type(value)


def _is_plain(value: Any) -> bool:
    """Whether its key tells all that the general path would ask of it, but for its values."""
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    return value is None or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def _are_small(runner: Runner, *matrices: Any) -> bool:
    size = sum(matrix.size for matrix in matrices)
    return size * runner.model.dtype.itemsize <= _MOST_COPIED_BYTES


def _is_compressed(value: Any) -> bool:
    return is_sparse(value) and value.format == "csr" and value.data.dtype.kind in "biuf"


class Prediction(CompiledCall):
    def __init__(self, runner: Runner, samples: Samples, room: int | None = None) -> None:
        model, rows = runner.model, len(samples)
        self._samples = samples = replace(samples, x=np.zeros(samples.x.shape, samples.x.dtype))
        signature = Signature(rows, samples.form, keeps_outputs=True, room=room)
        super().__init__(model, signature, runner.state, capacity=1)
        self.indices[0, :, 0] = np.arange(rows)
        self.bind(samples, threads=1)
        self.parts = (
            samples.x.reshape(rows, *samples.x_shape),
            self.plan.first_step(),
            () if self.faults is None else self.faults.reshape(-1).data,
            [check.table.reshape(-1).data for check in self.checks],
            self.results.reshape(rows, *model.output_shape(samples.x_shape)),
        )

    @staticmethod
    def suits(runner: Runner, samples: Samples) -> bool:
        outline = runner.model.outline(samples.x_shape)
        is_plain = Packed not in (type(samples.x_shape), type(outline.shapes[-1]))
        return is_plain and runner.is_self_contained and len(samples) * outline.work <= _MOST_WORK


class Continuation(Prediction):
    """A prediction that goes on from a state, as when text is written a token at a time."""

    @staticmethod
    def suits(runner: Runner, samples: Samples) -> bool:
        outline = runner.model.outline(samples.x_shape)
        is_plain = Packed not in (type(samples.x_shape), type(outline.shapes[-1]))
        return is_plain and len(samples) * outline.work <= _MOST_WORK

    def answer(self, x: np.ndarray, state: State) -> Any:
        given, run, faults, checks, output = self.parts
        given[...] = x
        if self.model.checks_input and isinstance(first := self.model.layers[0], FusedLayer):
            try:
                first.check_input(self._samples.x)
            except ValueError:
                return None
        state._load(self.carried)
        run()
        if any(faults) or any(map(any, checks)):
            return None
        state._save(self.carried)
        return output.copy()


class _WithTargets(CompiledCall):
    """It copies x and y into one array of the model's dtype, so that one product checks both."""

    _samples: Samples

    def _make_arrays(self, runner: Runner, samples: Samples, copies_x: bool = True) -> Samples:
        model, size = runner.model, samples.x.size * copies_x
        self._rows = rows = len(samples)
        assert model.loss is not None
        assert samples.y is not None
        self._flat = np.zeros(size + samples.y.size, model.dtype)
        x, y = (part.reshape(rows, -1) for part in np.split(self._flat, [size]))
        self._x_places = _places(x, samples.x_shape) if copies_x else []
        self._y_places, self._targets = _places(y, samples.y_shape), y.reshape(-1)
        shapes = samples.x_shape, samples.y_shape
        kinds = [field.kind for s in shapes if isinstance(s, Packed) for field in s.fields]
        self._bound_on_squares = _EXACT_SQUARES if "i" in kinds else math.inf
        first = model.layers[0]
        self._embedding = first if first.takes_tokens and isinstance(first, FusedLayer) else None
        self._output_shape = model.shapes(samples.x_shape)[-1]
        self._limits = model.loss.target_limits(samples.y_kind, samples.y_shape, self._output_shape)
        self._limits = None if samples.leaves_out else self._limits
        if copies_x:
            return replace(samples, x=x, y=y, is_unchecked=False)
        no_rows = np.empty((0, samples.x.shape[1]), samples.x.dtype)
        return replace(samples, x=no_rows, y=y, is_unchecked=no_rows.dtype.kind == "f")

    def _take(self, x: Any, y: Any) -> bool:
        """Copy a batch in. False if the general path should look at it."""
        if self._embedding is not None:
            try:
                self._embedding.check_input(x.reshape(self._rows, -1))
            except ValueError:
                return False
        for name, place in self._x_places:
            place[...] = x if name is None else x[name]
        for name, place in self._y_places:
            place[...] = y if name is None else y[name]
        flat, bound = self._flat, self._bound_on_squares
        if not flat.dot(flat) < bound and not (bound < math.inf and abs(flat).max() ** 2 < bound):
            return False
        if self._limits is not None:
            (low, high), y = self._limits, self._targets
            return low == -math.inf or low <= y[y.argmin()] <= y[y.argmax()] <= high
        samples, loss = self._samples, self.model.loss
        assert loss is not None
        try:
            loss.check_targets(samples.y, samples.y_shape, self._output_shape)
        except ValueError:
            return False
        return samples.leaves_out or not loss.leaves_out(samples.y)


def _places(matrix: np.ndarray, shape: Any) -> list[tuple[Any, np.ndarray]]:
    """Where each of the caller's arrays is copied to, by name."""
    if isinstance(shape, Packed):
        return list(zip((field.name for field in shape.fields), shape.views(matrix), strict=True))
    return [(None, matrix.reshape(len(matrix), *shape))]


class Evaluation(_WithTargets):
    def __init__(self, runner: Runner, samples: Samples) -> None:
        self._samples = samples = self._make_arrays(runner, samples)
        signature = Signature(runner.padded(len(samples), samples), samples.form)
        super().__init__(runner.model, signature, runner.state, capacity=1)
        self.indices[0, : len(samples), 0] = np.arange(len(samples))

    @staticmethod
    def suits(runner: Runner, samples: Samples) -> bool:
        is_one_batch = runner.padded(len(samples), samples) >= len(samples)
        counts_all = not (samples.leaves_out or runner.model.outline(samples.x_shape).is_masked)
        return is_one_batch and counts_all and _are_small(runner, *samples.matrices)

    @np.errstate(all="ignore")
    def answer(self, x: Any, y: Any) -> float | None:
        if not self._take(x, y):
            return None
        self.bind(self._samples)
        self.run(1)
        return self.signature.rows * self.loss(1, 0, self._rows) / self._rows


class Step(_WithTargets):
    """It reads a large x where it lies."""

    def __init__(self, runner: Runner, samples: Samples) -> None:
        self._state = runner.state
        self._copies_x = _are_small(runner, *samples.matrices)
        self._samples = self._make_arrays(runner, samples, self._copies_x)
        signature = runner.step_signature(self._samples, self._rows, is_guarded=True)
        super().__init__(runner.model, signature, runner.state)
        self.indices[:, :, 0] = np.arange(self._rows)
        self._losses = self.losses.reshape(self.capacity, -1)
        self._ones = np.ones(self._losses.shape[1], self.model.dtype)

    @staticmethod
    def suits(runner: Runner, samples: Samples) -> bool:
        """A large x is checked by the step itself, too late to spare a running statistic."""
        has_statistics = not all(parameter.trainable for parameter in runner.model.changing)
        can_read_x = not has_statistics and not isinstance(samples.x_shape, Packed)
        return _are_small(runner, *([samples.y] if can_read_x else samples.matrices))

    def is_current(self, runner: Runner) -> bool:
        """Whether it still suits the optimizer. It also takes up any new limit on threads."""
        assert self.update is not None
        resolve_optimizer(self._state.optimizer)  # which checks any edits to it
        runner.follow_optimizer()
        signature = runner.step_signature(self._samples, self._rows, is_guarded=True)
        if signature != self.signature or not self.update.has_current_slots:
            return False
        self._threads = thread_limit()
        self.bind(self._samples, self._threads)
        return True

    @np.errstate(all="ignore")
    def answer(self, x: Any, y: Any, row: int) -> float | None:
        if not self._take(x, y):
            return None
        if self._copies_x:
            self.run(1, row)
        else:
            matrices = x.reshape(self._rows, -1), self._samples.y
            self.plan.prepare(dict(zip(self._sources, matrices, strict=True)), self._threads)
            self.run(1, row)
            self.plan.release()
            if self.faults is not None and self.faults[row, 0, 0]:
                return None
        self._state.clock.steps += 1
        return float(self._losses[row].dot(self._ones))


class Shortcuts:
    """They lie in the runner's cache, by the shapes and dtypes of the caller's arguments."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._model, self._cache = runner, runner.model, runner.cache
        self._counts: tuple[dict[Hashable, int], ...] = {}, {}
        """Of recent shapes with several rows, and with one, which those must not crowd out."""

    def predict(self, x: Any, layers: list[Any]) -> Any:
        if type(x) is not np.ndarray:
            return self._predict_sparse(x, layers) if _is_compressed(x) else None
        if not self._model.is_untouched(layers):
            return None
        call = self._cache.pop(key := (x.shape, x.dtype), None)
        if call is None or (call.trace is not None and not self._model.still_has(call.trace)):
            return None
        given, run, faults, checks, output = call.parts
        given[...] = x
        run()
        result = None if any(faults) or (checks and any(map(any, checks))) else output.copy()
        self._cache[key] = call
        return result

    def go_on(self, x: Any, state: State, layers: list[Any]) -> Any:
        if type(x) is not np.ndarray or not isinstance(state, State):
            return None
        key = Continuation, _key(x), state._room
        if (call := self._take_out(key, layers, self._model.loss)) is None:
            return None
        try:
            return call.answer(x, state)
        finally:
            self._cache[key] = call

    def _predict_sparse(self, x: Any, layers: list[Any]) -> Any:
        key = SparsePrediction, x.shape
        if (call := self._take_out(key, layers, self._model.loss)) is None:
            return None
        result = call.answer(x)
        self._cache[key] = call
        return result

    def _take_out(self, key: Hashable, layers: list[Any], loss: object) -> Any:
        model = self._model
        if loss is not model.loss or not model.is_untouched(layers):
            return None
        call = self._cache.pop(key, None)
        return call if call is None or call.trace is None or model.still_has(call.trace) else None

    def loss(self, x: Any, y: Any, layers: list[Any], loss: object) -> float | None:
        if (call := self._take_out(key := (Evaluation, _key(x), _key(y)), layers, loss)) is None:
            return None
        result = call.answer(x, y)
        self._cache[key] = call
        return result

    def step(self, x: Any, y: Any, layers: list[Any], loss: object) -> float | None:
        if (call := self._take_out(key := (Step, _key(x), _key(y)), layers, loss)) is None:
            return None
        if (row := call.update.filled_row(1)) is None:
            if not call.is_current(self._runner):
                return None
            with np.errstate(all="ignore"):  # a rising schedule may overflow at steps never taken
                row = call.update.fill(1, call.signature.rows)
        result = call.answer(x, y, row)
        self._cache[key] = call
        return result

    def note(self, kind: Any, samples: Samples, *given: Any, **options: Any) -> None:
        """Count a call that the general path has answered, and record it once it comes often."""
        runner, counts = self._runner, self._counts[len(samples) == 1]
        key = _key(*given) if kind is Prediction else (kind, *map(_key, given), *options.values())
        is_plain = all(map(_is_plain, given))
        if kind is SparsePrediction:
            key, is_plain = (kind, samples.x.shape), _is_compressed(*given)
        can_bind = runner.is_self_contained or (runner.is_all_kernels and self._model.takes_tokens)
        if not (can_bind and is_plain) or key in self._cache:
            return
        counts[key] = count = counts.pop(key, 0) + 1
        for old in list(counts)[:-_SHAPES_COUNTED]:
            counts.pop(old, None)
        if count < _CALLS_BEFORE_RECORDING:
            return
        counts[key] = -sys.maxsize  # if it will not do, it is not tried again while it keeps coming
        if kind.suits(runner, samples):
            call = self._cache.record(partial(kind, runner, samples, **options))
            if kind is Step or not call.key_tables:  # only a step has its noise planned
                counts[key], self._cache[key] = 0, call
