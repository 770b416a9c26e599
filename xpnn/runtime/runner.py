"""Running a model's steps over rows of data."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from xpnn.backend.arrays import Array, Shape
from xpnn.backend.cpu.multiply import are_compiled
from xpnn.data.feeds import Piece
from xpnn.data.samples import Samples
from xpnn.data.validation import require_finite
from xpnn.runtime.forks import keep_unlocked
from xpnn.runtime.model import Model
from xpnn.runtime.state import TrainingState
from xpnn.runtime.step import Layout, Step, Update

_KEPT_STEPS = 32
# The most rows, and the most activations, in a batch of predictions.
_INFERENCE_ON_CPU = 384, 1 << 22
_INFERENCE_ON_GPU = 8192, 1 << 23
_WORK_WORTH_COMPILING: float = 2e8
_WORK_A_CALL = 2e7
_STEPS_A_RUN_IN_PYTHON = 64  # the user's code may be slow, and checkpoints fall between runs


def _rounded_up(rows: int) -> int:
    """To three significant bits, so that every count of rows is served by a few recordings."""
    unit = 1 << max(rows.bit_length() - 3, 0)
    return -(-rows // unit) * unit


def is_lost(total: Array) -> bool:
    """Whether a running loss is no longer finite. A GPU's is not waited for."""
    return isinstance(total, float) and not math.isfinite(total)


class Runner:
    """Records each layout of step on first use, and keeps the most recent ones."""

    def __init__(
        self, model: Model, state: TrainingState, compiled: bool, was_loaded: bool = False
    ) -> None:
        self.model, self._state, self._compiled = model, state, compiled
        self._steps: dict[Layout, Step] = {}
        self._slots = state.slots
        self._batch_sizes: dict[Shape, int] = {}
        must_compile = was_loaded and model.device == "cpu" and not are_compiled(model.dtype)
        self._patience = _WORK_WORTH_COMPILING if must_compile else 0
        keep_unlocked(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()
        # A user's layer keeps its batch on itself, so it can serve one thread at a time.
        self._turn = threading.RLock() if self.model.runs_users_code else contextlib.nullcontext()

    @property
    def is_compiled(self) -> bool:
        return self._compiled and self._patience <= 0

    def _spend_patience(self, work: float) -> None:
        """With no kernels in the cache, a loaded model's first answers come sooner without them."""
        if self._patience > 0:
            self._patience -= work
            if self._patience <= 0:
                with self._lock:
                    self._steps.clear()

    @contextlib.contextmanager
    def _step(self, layout: Layout, samples: Samples) -> Iterator[Step]:
        """A step is taken out while in use, so another thread records one of its own."""
        with self._turn:
            with self._lock:
                step = self._steps.pop(layout, None)
            if step is None or (step.trace is not None and not step.trace.refresh()):
                step = self.new_step(layout)
            try:
                step.bind(samples)
                yield step
            finally:
                step.plan.release()
            with self._lock:
                self._steps[layout] = step
                if len(self._steps) > _KEPT_STEPS:
                    del self._steps[next(iter(self._steps))]

    def new_step(self, layout: Layout) -> Step:
        return Step(self.model, layout, self._state.slots, self.is_compiled)

    def follow_optimizer(self) -> None:
        self._state.follow_optimizer(self.model.changing)
        if self._slots is not self._state.slots:
            self._slots = self._state.slots
            with self._lock:
                self._steps = {key: step for key, step in self._steps.items() if key.update is None}

    def train(
        self,
        piece: Piece,
        pause: Callable[[], int],
        on_steps: Callable[[int], None],
        is_guarded: bool = False,
    ) -> None:
        """Advances the clock, and stops early once its loss is lost.

        `pause` is called before each run of steps, and says how many it may have.
        """
        samples, order, batch_size = piece
        self._spend_patience(math.inf)
        whole = len(order) - len(order) % batch_size
        clock = self._state.clock
        longest = _STEPS_A_RUN_IN_PYTHON if self.model.calls_python else len(order)
        for batches in (order[:whole].reshape(-1, batch_size), order[whole:][None]):
            if not batches.size:
                continue
            rows, start = batches.shape[1], 0
            while start < len(batches):
                with self._step(self.training_layout(samples, rows, is_guarded), samples) as step:
                    most = 1 if step.trace and step.trace.reads("steps_done") else longest
                    indices = batches[start : start + min(step.capacity, most, pause())]
                    clock.loss = clock.loss + rows * self._take_steps(step, indices)
                    start += len(indices)
                    on_steps(len(indices))
                    if is_lost(clock.loss):
                        return

    def train_epochs(
        self, samples: Samples, orders: Iterator[np.ndarray], batch_size: int
    ) -> list[float]:
        """As many epochs of equal batches as one run of steps holds. Returns the loss of each."""
        batches = len(samples) // batch_size
        with self._step(self.training_layout(samples, batch_size), samples) as step:
            if step.trace and step.trace.reads("steps_done", "epochs_done"):
                return []
            if not (taken := list(islice(orders, step.capacity // batches))):
                return []
            self._take_steps(step, np.concatenate(taken).reshape(-1, batch_size))
            losses = step.losses[: len(taken) * batches].reshape(len(taken), -1)
            return (batch_size * losses.sum(axis=1, dtype=np.float64) / len(samples)).tolist()

    def training_layout(self, samples: Samples, rows: int, is_guarded: bool = False) -> Layout:
        optimizer = self._state.optimizer
        clips, is_guarded = optimizer.clip_norm is not None, is_guarded and self.model.traced > 0
        update = Update(optimizer.rule, clips, optimizer.l2 > 0, is_guarded)
        return Layout.of(samples, rows, update)

    def fill_tables(self, step: Step, count: int) -> None:
        """With the optimizer's coefficients and the keys of the next steps."""
        state = self._state
        optimizer, clock = state.optimizer, state.clock
        rates = optimizer.rates(clock.steps - clock.schedule_start, count)
        first = clock.steps - clock.rule_start + 1
        numbers = np.arange(first, first + count, dtype=float)
        extras = optimizer.clip_norm or 0, optimizer.penalty(step.indices.shape[1])
        for scale, table in step.coefficients.items():
            coefficients = optimizer.coefficients(rates * scale, numbers)
            for column, values in enumerate((*coefficients, *extras)):
                table[:count, 0, column] = values
        step.rates[:count, 0, 0] = rates
        for use, table in enumerate(step.key_tables):
            table[:count, 0, 0] = state.noise_keys(use, count)

    def _take_steps(self, step: Step, indices: np.ndarray) -> Array:
        clock, count = self._state.clock, len(indices)
        self.fill_tables(step, count)
        step.indices[:count, :, 0] = indices
        step.run(count)
        clock.steps += count
        clock.batches += count
        return step.loss(count)

    def _inference_rows(self, x_shape: Shape, count: int) -> int:
        """The most in a batch, when there are `count` in all."""
        if x_shape not in self._batch_sizes:
            rows, elements = _INFERENCE_ON_CPU if self.model.device == "cpu" else _INFERENCE_ON_GPU
            widths = sum(map(math.prod, self.model.shapes(x_shape)))
            self._batch_sizes[x_shape] = max(1, min(rows, elements // widths))
        most = self._batch_sizes[x_shape]
        return count if count > most and self.model.needs_all_rows(x_shape) else most

    def padded(self, rows: int, x_shape: Shape) -> int:
        """The rows of a batch for these. A user's layer may look across it, so sees no padding."""
        most = self._inference_rows(x_shape, rows)
        return min(rows if self.model.runs_users_code else _rounded_up(rows), most)

    def infer(
        self,
        samples: Samples,
        order: np.ndarray,
        outputs: Array | None = None,
        is_noisy: bool = False,
    ) -> float:
        """Fill `outputs`, if given. Returns the loss summed over the rows, or 0 with no y."""
        batch_size = self._inference_rows(samples.x_shape, len(order))
        if self._patience > 0:
            self._spend_patience(_WORK_A_CALL + len(order) * self.model.work(samples.x_shape))
        total, done = 0.0, 0
        while done < len(order):
            real = min(batch_size, len(order) - done)
            rows = self.padded(real, samples.x_shape)
            layout = Layout.of(samples, rows, keeps_outputs=outputs is not None)
            layout = layout._replace(is_noisy=True) if is_noisy else layout
            with self._step(layout, samples) as step:
                while count := min((len(order) - done) // real, step.capacity):
                    indices = step.indices[:count, :, 0]
                    indices[:, :real] = order[done : done + count * real].reshape(count, real)
                    indices[:, real:] = 0
                    if tables := step.key_tables:
                        keys = self._state.prediction_keys(len(tables), count)
                        for table, column in zip(tables, keys, strict=True):
                            table[:count, 0, 0] = column
                    step.run(count)
                    if samples.is_unchecked and step.faults[:count].any():
                        require_finite(samples.x, "x", self.model.dtype)
                    if outputs is not None:
                        results = step.outputs[:count, :real]
                        outputs[done : done + count * real].reshape(results.shape)[...] = results
                    if samples.y is not None:
                        total += rows * step.loss(count, real)
                    done += count * real
        return float(total)
