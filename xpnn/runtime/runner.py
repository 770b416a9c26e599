"""Running a model's compiled calls over rows of data: outputs, loss, gradients and steps."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from xpnn.backend.arena import Workspace
from xpnn.backend.arrays import Array, to_host
from xpnn.backend.cpu.multiply import are_compiled
from xpnn.backend.sparse import is_mostly_zeros
from xpnn.data.feeds import Feed, Piece
from xpnn.data.samples import Samples
from xpnn.data.validation import require_finite
from xpnn.parameter import Parameter
from xpnn.runtime.cache import CallCache
from xpnn.runtime.carrying import State
from xpnn.runtime.compiled import CompiledCall, Signature
from xpnn.runtime.forks import keep_unlocked
from xpnn.runtime.model import Model
from xpnn.runtime.state import TrainingState
from xpnn.runtime.update import UpdateKind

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
    def __init__(
        self, model: Model, state: TrainingState, compiled: bool, was_loaded: bool = False
    ) -> None:
        self.model, self.state, self._compiled = model, state, compiled
        self.cache = CallCache()
        self._workspaces: list[Workspace] = []
        """One serves every shape. There are more only if threads have called at the same time."""
        self._slots: object = None
        """The optimizer's arrays that the cached steps were recorded on."""
        # With no kernels on disk, a loaded model's first answers come sooner without them.
        is_cold = was_loaded and model.device == "cpu" and not are_compiled(model.dtype)
        self._work_until_compiling = _WORK_WORTH_COMPILING if is_cold else 0
        keep_unlocked(self)

    def make_locks(self) -> None:
        # A user's layer keeps its batch on itself, so it can serve one thread at a time.
        self._turn = threading.RLock() if self.model.runs_users_code else contextlib.nullcontext()

    @property
    def is_compiled(self) -> bool:
        return self._compiled and self._work_until_compiling <= 0

    @property
    def is_all_kernels(self) -> bool:
        """Whether its calls are compiled from end to end."""
        return self.model.device == "cpu" and self.is_compiled and not self.model.calls_python

    @property
    def is_self_contained(self) -> bool:
        """Whether, besides, no layer asks to see the data."""
        return self.is_all_kernels and not self.model.checks_input

    def _count_work(self, work: float) -> None:
        """A loaded model runs on reference forms until it has done enough to repay compiling."""
        if self._work_until_compiling > 0:
            self._work_until_compiling -= work
            if self._work_until_compiling <= 0:
                self.cache.clear()

    @contextlib.contextmanager
    def _call(
        self, signature: Signature, samples: Samples, state: State | None = None
    ) -> Iterator[CompiledCall]:
        """From the cache or newly recorded, bound to these samples, and this thread's alone."""
        signature = signature if state is None else signature._replace(room=state._room)
        with self._turn:
            try:
                workspace = self._workspaces.pop()
            except IndexError:
                workspace = Workspace()
            try:
                call = self.cache.pop((signature, workspace), None)
                if call is None or (call.trace is not None and not call.trace.refresh()):
                    call = self.cache.record(partial(self._new_call, signature, samples, workspace))
                try:
                    call.bind(samples)
                    if state is not None:
                        state._load(call.carried)
                    yield call
                    if state is not None:
                        state._save(call.carried)
                finally:
                    call.plan.release()
                self.cache[signature, workspace] = call
            finally:
                self._workspaces.append(workspace)

    def _new_call(self, signature: Signature, samples: Samples, space: Workspace) -> CompiledCall:
        call = CompiledCall(self.model, signature, self.state, self.is_compiled, workspace=space)
        call.bind(samples)  # which allocates too
        return call

    def _most_rows(self, samples: Samples, count: int) -> int:
        """In a batch of predictions, when there are `count` in all."""
        rows, elements = _INFERENCE_ON_CPU if self.model.device == "cpu" else _INFERENCE_ON_GPU
        outline = self.model.outline(x_shape := samples.x_shape)
        activations = outline.activations
        if outline.only_multiplies_input and is_mostly_zeros(samples.x, samples.y is not None):
            activations -= samples.x.shape[1]
        most = max(1, min(rows, elements // activations))
        return count if count > most and self.model.needs_all_rows(x_shape) else most

    def padded(self, rows: int, samples: Samples) -> int:
        """The rows of a batch for these. A user's layer may look across it, so sees no padding."""
        most = self._most_rows(samples, rows)
        return min(rows if self.model.runs_users_code else _rounded_up(rows), most)

    def infer(
        self,
        samples: Samples,
        order: np.ndarray,
        outputs: Array | None = None,
        is_noisy: bool = False,
        masks: Array | None = None,
        state: State | None = None,
    ) -> float:
        """Fill any `outputs` and `masks`. Returns the loss summed over the rows, or 0 with no y."""
        x_shape, is_unchecked = samples.x_shape, samples.is_unchecked
        batch_size = self._most_rows(samples, len(order)) if state is None else len(order)
        self._count_work(_WORK_A_CALL + len(order) * self.model.outline(x_shape).work)
        total, done, keeps = 0.0, 0, outputs is not None
        while done < len(order):
            real = min(batch_size, len(order) - done)
            rows = self.padded(real, samples) if state is None else real
            signature = Signature(rows, samples.form, keeps_outputs=keeps, is_noisy=is_noisy)
            with self._call(signature, samples, state) as call:
                count = min((len(order) - done) // real, call.capacity)
                taken, indices = slice(done, done + count * real), call.indices[:count, :, 0]
                indices[:, :real], indices[:, real:] = order[taken].reshape(count, real), 0
                if call.key_tables:
                    self.state.fill_prediction_keys(call.key_tables, count)
                call.run(count)
                if is_unchecked and call.faults[:count].any():
                    require_finite(samples.x, "x", self.model.dtype)
                    is_unchecked = False  # it was an overflow, of which there may be many more
                if outputs is not None:
                    results = call.results[:count, :real]
                    outputs[taken].reshape(results.shape)[...] = results
                if masks is not None:
                    masks[taken] = call.masks[:count, :real].reshape(count * real, -1)
                if samples.y is not None:
                    total += rows * call.loss(count, rows=real)
            done = taken.stop
        return float(total)

    def gradients(self, feed: Feed, batch_size: int) -> tuple[float, dict[Parameter, np.ndarray]]:
        """The loss and its gradients, summed over the rows, of a model with no noise in it."""
        self._count_work(math.inf)
        loss, sums = 0.0, dict[Parameter, np.ndarray]()
        for samples, order, size in feed.pieces(batch_size, None):
            while rows := min(size, len(order)):
                signature = Signature(rows, samples.form, sums_gradients=True)
                with self._call(signature, samples) as call:
                    count = min(len(order) // rows, call.capacity)
                    call.indices[:count, :, 0] = order[: count * rows].reshape(count, rows)
                    call.run(count)
                    loss += rows * call.loss(count)
                    for parameter, total in call.gradient_sums.items():
                        sums[parameter] = sums.get(parameter, 0) + rows * to_host(total)
                        total.fill(0)
                order = order[count * rows :]
        return float(loss), sums

    def follow_optimizer(self) -> None:
        """Take up any edit to it, and drop the steps that were recorded on arrays it has lost."""
        state, optimizer = self.state, self.state.optimizer
        is_same = state.schedule is optimizer.lr and state.rule == optimizer.rule
        if not (is_same and self._slots is state.slots):
            state.follow_optimizer(self.model.changing)
            if self._slots is not state.slots:
                self._slots = state.slots
                self.cache.drop_updates()

    def step_signature(self, samples: Samples, rows: int, is_guarded: bool = False) -> Signature:
        can_fail = samples.is_unchecked or self.model.traced > 0
        update = UpdateKind.of(self.state.optimizer, is_guarded and can_fail)
        portion = samples.portion_of(rows) if samples.portion_of else None
        return Signature(rows, samples.form, update, portion)

    def train(
        self,
        piece: Piece,
        pause: Callable[[], int],
        on_steps: Callable[[int], None],
        is_guarded: bool = False,
        state: State | None = None,
    ) -> None:
        """Advances the clock, and stops early once its loss is lost.

        `pause` is called before each run of steps, and says how many it may have.
        """
        (samples, order, batch_size), clock = piece, self.state.clock
        self._count_work(math.inf)
        longest = _STEPS_A_RUN_IN_PYTHON if self.model.calls_python else len(order)
        while len(order) and not is_lost(clock.loss):
            rows = min(batch_size, len(order))
            with self._call(self.step_signature(samples, rows, is_guarded), samples, state) as call:
                most = 1 if call.trace and call.trace.reads("steps_done") else longest
                count = min(len(order) // rows, call.capacity, most, pause())
                first = self._take_steps(call, order[: count * rows].reshape(count, rows))
                clock.loss = clock.loss + rows * call.loss(count, first)
            order = order[count * rows :]
            on_steps(count)

    def train_epochs(
        self, samples: Samples, orders: Iterator[np.ndarray], batch_size: int
    ) -> list[float]:
        """As many epochs of equal batches as one run of steps holds. Returns the loss of each."""
        self._count_work(math.inf)
        batches = len(samples) // batch_size
        with self._call(self.step_signature(samples, batch_size), samples) as call:
            if call.trace and call.trace.reads("steps_done", "epochs_done"):
                return []
            if not (taken := list(islice(orders, call.capacity // batches))):
                return []
            first = self._take_steps(call, np.concatenate(taken).reshape(-1, batch_size))
            losses = call.losses[first : first + len(taken) * batches].reshape(len(taken), -1)
            return (batch_size * losses.sum(axis=1, dtype=np.float64) / len(samples)).tolist()

    def _take_steps(self, call: CompiledCall, indices: np.ndarray) -> int:
        """Returns the row of the call's tables that the first one had."""
        assert call.update is not None
        clock, (count, rows) = self.state.clock, indices.shape
        first = call.update.fill(count, rows)
        call.indices[first : first + count, :, 0] = indices
        call.run(count, first)
        clock.steps += count
        clock.batches += count
        return first
