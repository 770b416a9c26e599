"""One call of a model, recorded for one kind of batch: from gathering rows to updating weights."""

import math
import weakref
from typing import NamedTuple

import numpy as np

from xpnn.backend.arena import Workspace
from xpnn.backend.arrays import Array
from xpnn.backend.carried import Carried
from xpnn.backend.cpu.segment import has_kernel
from xpnn.backend.devices import array_module
from xpnn.backend.operations import Operation, Source, Value
from xpnn.backend.plan import BasePlan, Plan
from xpnn.backend.recorder import Recorder
from xpnn.backend.threads import thread_limit
from xpnn.backend.views import as_matrix
from xpnn.data.samples import Form, Portion, Samples
from xpnn.layers.dense import FCLayer
from xpnn.layers.tree import reachable
from xpnn.runtime import counting
from xpnn.runtime.lazy import find_used_rows
from xpnn.runtime.model import Model
from xpnn.runtime.state import TrainingState
from xpnn.runtime.update import Update, UpdateKind
from xpnn_kernels.formulas import arithmetic


class _Limits(NamedTuple):
    """On a run of steps, during which nothing hears Ctrl-C."""

    work: float
    """In multiply-adds."""
    rows: int
    steps: int
    outputs: int
    forward_operations: int
    """On a GPU each operation of each step may become a node of one graph."""


_ON_CPU = _Limits(8e9, 1 << 15, 2048, 1 << 18, 1 << 30)
_ON_GPU = _Limits(5e11, 1 << 20, 256, 1 << 24, 2048)


class Signature(NamedTuple):
    """All that a recording depends on, beside the model. A batch with targets gives its loss."""

    rows: int
    form: Form
    update: UpdateKind | None = None
    portion: Portion | None = None
    """Where ranks train together, this one's part of the rows."""
    keeps_outputs: bool = False
    is_noisy: bool = False
    """Whether predictions have the dropout and the noise of training."""
    sums_gradients: bool = False
    room: int | None = None
    """For a call that goes on from a state: how many earlier steps a history can hold."""


def _plan(
    model: Model, operations: list[Operation], compiled: bool, workspace: Workspace | None
) -> BasePlan:
    if model.device == "cpu":
        return Plan(operations, compiled, workspace)
    from xpnn.backend.cuda.plan import make_plan

    return make_plan(operations, model.dtype, model.precision, compiled)


def _longest_run(model: Model, signature: Signature, update_work: int) -> int:
    rows, outline = signature.rows, model.outline(signature.form.x_shape)
    positions = math.prod(outline.shapes[-1][:-1])  # each has a loss
    unread = set(() if signature.portion else model.sparse_tables)
    weights = sum(math.prod(p.shape) for p in model.parameters if p not in unread)
    # Reading a weight costs about as much as using it on 16 rows.
    work = 3 * (rows * outline.work + 16 * weights) + update_work + 1
    limits = _ON_CPU if model.device == "cpu" else _ON_GPU
    most = min(
        limits.work // work,
        limits.rows // (rows * positions),
        limits.forward_operations // (outline.operations + 1),
        limits.steps,
    )
    if signature.keeps_outputs:
        most = min(most, limits.outputs // (rows * math.prod(outline.shapes[-1])))
    return max(1, int(most))


class CompiledCall:
    """It runs up to `capacity` steps at a time, each with its own row of every table.

    `bind` it to data, write row numbers into `indices`, `run`, and read `losses` or `results`.
    """

    def __init__(
        self,
        model: Model,
        signature: Signature,
        state: TrainingState,
        compiled: bool = True,
        capacity: int | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        self.model, self.signature = model, signature
        self.update = signature.update and Update(model, signature.update, state)
        work = self.update.work if self.update else 0
        capacity = capacity if signature.room is None else 1
        self.capacity = capacity or _longest_run(model, signature, work)
        self.faults: Array = None
        """For rows that nothing has checked: a table that stays zero while they are finite."""
        self.results: Array = None
        self.masks: Array = None
        """For a loss or outputs of padded sequences: a table that is 1 where a step counts."""
        ops = self._record(compiled)
        self.carried = ops.carried
        self.key_tables = ops.key_tables
        self._upload = None if model.device == "cpu" else ops.upload
        self.plan = plan = _plan(model, ops.operations, compiled, workspace)
        # Kernels know the data by its address. Python needs the arrays, and threads a new limit.
        self._stays_bound = (
            isinstance(plan, Plan)
            and compiled
            and not plan.can_use_threads
            and all(map(has_kernel, plan.operations))
        )
        self._bound: weakref.ref[Samples] | None = None

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (self.plan, self.results, self.carried) if one is not None)

    def _record(self, compiled: bool) -> Recorder:
        model, signature, update = self.model, self.signature, self.update
        form, portion, xp = signature.form, signature.portion, array_module(model.device)
        goes_back = update is not None or signature.sums_gradients
        rank = portion and portion.recorder(xp, model.dtype, self.capacity)
        ops = rank or Recorder(xp, model.dtype, goes_back or signature.is_noisy, self.capacity)
        model.prepare(ops, compiled)
        ops.carried = None if signature.room is None else Carried(ops, signature.room)
        if signature.is_noisy:  # so that no running statistic moves
            ops.frozen = {id(layer): layer for layer in reachable(model.layers)}

        self.indices: np.ndarray
        self.indices, indices = ops.table((signature.rows, 1), np.int64)
        indices = indices[portion.rows] if portion else indices
        self._sources = [Source(*matrix) for matrix in form.matrices]
        ops.input_is_sparse = form.was_sparse
        x, *targets = (ops.gather(source, indices) for source in self._sources)
        x = x.reshape(x.shape[0], *model.input_shape(form.x_shape))

        mode = ops.training, form.y, len(targets) > 1, goes_back
        self.trace = trace = model.trace(x.shape[0], form.x_shape, *mode)
        trained = {parameter for parameter in model.changing if parameter.trainable}
        ends_in_trace = model.traced == len(model.layers)
        needs_output = signature.keeps_outputs or not ends_in_trace
        if trace is not None and ops.carried is not None:
            trace.require_stepwise()
        if trace is not None:
            trace.lower(ops, [x, *targets], needs_output, trained)
        self.checks = [] if trace is None else trace.checks
        values, backwards = model.forward(ops, x, trace) if needs_output else ([], [])
        faults = [self._record_faults(ops, x, values)] if form.is_unchecked else []
        if signature.keeps_outputs:
            self._keep(ops, values[-1])
        if ops.mask is not None and not goes_back:
            self.masks, entry = ops.results(ops.mask.shape[:2])
            ops.copy(ops.mask.reshape(*entry.shape), entry)
        if not targets:
            return ops

        if trace is not None and ends_in_trace:
            output = trace.head()
        else:
            shapes = model.shapes(form.x_shape)
            output, backwards = model.ending.record(ops, values, backwards, shapes)
        losses, gradient = self._record_loss(ops, ops.contiguous(output), *targets)
        if not goes_back:
            return ops

        gradient = rank.weighted(gradient) if rank else gradient
        for backward in reversed(backwards):
            gradient = backward(gradient)
        if trace is not None:
            trace.backward(gradient)
        ops.gradients = {p: value for p, value in ops.gradients.items() if p in trained}
        # Ranks add up arrays of one shape, which lists of their own rows would not be.
        listed = find_used_rows(ops, model.sparse_tables if update else (), may_list=not rank)
        if rank:
            self.losses = rank.add_up(losses, model.changing)
        if update is None:
            self._sum_gradients(ops)
        else:
            update.record(ops, [*(check.entry for check in self.checks), *faults], listed)
        return ops

    def _keep(self, ops: Recorder, value: Value) -> None:
        self.results, entry = ops.results(value.shape)
        ops.copy(value, entry)

    def _record_faults(self, ops: Recorder, x: Value, values: list[Value]) -> Value:
        """NaN or infinity in a row spoils every output of a dense layer, so one of those tells."""
        is_dense = type(self.model.layers[0]) is FCLayer and not self.model.traced
        witness = as_matrix(values[1])[:, :1] if is_dense else x.reshape(x.shape[0], -1)
        if self.update is not None:  # which needs one answer for the whole batch
            witness = ops.map(arithmetic.nan_unless_finite, witness).reshape(1, -1)
        self.faults, entry = ops.results((witness.shape[0], 1))
        return ops.map(arithmetic.nan_unless_finite, witness, out=[entry])

    def _record_loss(
        self, ops: Recorder, output: Value, y: Value, weights: Value | None = None
    ) -> tuple[Value, Value]:
        """The loss of each row, and the output's gradient."""
        loss = self.model.loss
        assert loss is not None
        counts = counting.counts_of(ops, loss, output, y, self.signature.form.leaves_out)
        if counts is not None:
            # A score's batches may have spare rows, so its caller does the counting.
            is_mean = self.update is not None or self.signature.sums_gradients
            weights = counting.term_weights(ops, counts, weights, is_mean)
            self.losses, losses = ops.results(counts.shape)
            return losses, counting.applied(ops, loss, output, y, weights, losses)
        self.losses, losses = ops.results((output.shape[0], loss.terms_a_sample(output.shape[1:])))
        return losses, loss.apply(ops, output, y, weights, losses)

    def _sum_gradients(self, ops: Recorder) -> None:
        self.gradient_sums = {p: ops.xp.zeros(p.shape, ops.dtype) for p in ops.gradients}
        """Over all the batches that it has run on, until the caller clears them."""
        for parameter, value in ops.gradients.items():
            gradient = as_matrix(value)
            total = ops.view(self.gradient_sums[parameter]).reshape(*gradient.shape)
            ops.map(arithmetic.add, total, gradient, out=[total])

    def bind(self, samples: Samples, threads: int | None = None) -> None:
        """Until `plan.release`."""
        if self._bound is None or self._bound() is not samples:
            self._bound = None
            threads = threads or (thread_limit() if self.plan.can_use_threads else 1)
            self.plan.prepare(dict(zip(self._sources, samples.matrices, strict=True)), threads)
            self._bound = weakref.ref(samples) if self._stays_bound else None

    def run(self, steps: int, first: int = 0) -> None:
        """With those rows of the tables."""
        if self._upload is not None:
            self._upload(first + steps)
        self.plan.run(steps, first)
        for check in self.checks:
            if steps > 1 or check.table[first, 0, 0]:
                check.require(steps, first)

    def loss(self, steps: int, first: int = 0, rows: int | None = None) -> Array:
        """Summed over those steps and rows: a float, or on a GPU one that may not be ready."""
        total = self.losses[first : first + steps, :rows].sum(dtype=np.float64)
        return float(total) if isinstance(total, np.generic) else total
