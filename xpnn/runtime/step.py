"""One step, recorded for one layout of batch: from gathering rows to updating weights."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array, Shape, is_sparse
from xpnn.backend.devices import array_module
from xpnn.backend.operations import Operation, Source, Value
from xpnn.backend.plan import BasePlan, Plan
from xpnn.backend.recorder import Recorder
from xpnn.backend.threads import thread_limit
from xpnn.backend.views import as_matrix
from xpnn.data.samples import Samples
from xpnn.layers.tree import reachable
from xpnn.optimizers import Rule
from xpnn.parameter import Parameter
from xpnn.runtime.model import Model
from xpnn_kernels.formulas import arithmetic, updates

if TYPE_CHECKING:
    from xpnn.distributed.reduction import Portion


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


class Update(NamedTuple):
    rule: Rule
    clips: bool
    penalises: bool
    is_guarded: bool = False
    """Whether a step that finds a bad index leaves the weights alone, as nothing will undo it."""


class Layout(NamedTuple):
    """All that a recording depends on, beside the model."""

    rows: int
    x_shape: Shape
    columns: tuple[tuple[np.dtype, int, bool], ...]
    """The dtype, width and sparseness of x, then of y and the weights where there are any."""
    update: Update | None = None
    keeps_outputs: bool = False
    portion: "Portion | None" = None
    """Where ranks train together, this one's part of the rows."""
    checks_x: bool = False
    y_form: tuple[Shape, str] | None = None
    """One sample's shape, and the kind of dtype that it was given in."""
    is_noisy: bool = False
    """Whether predictions have the dropout and the noise of training."""

    @classmethod
    def of(
        cls, samples: Samples, rows: int, update: Update | None = None, keeps_outputs: bool = False
    ) -> "Layout":
        columns = tuple([(m.dtype, m.shape[1], is_sparse(m)) for m in samples.matrices])
        portion = samples.portion_of(rows) if samples.portion_of else None
        y_form = None if samples.y is None else (samples.y_shape, samples.y_kind)
        last = portion, samples.is_unchecked, y_form
        return cls(rows, samples.x_shape, columns, update, keeps_outputs, *last)


def _plan(model: Model, operations: list[Operation], compiled: bool) -> BasePlan:
    if model.device == "cpu":
        return Plan(operations, compiled)
    from xpnn.backend.cuda.plan import make_plan

    return make_plan(operations, model.dtype, model.precision, compiled)


def _steps_a_run(model: Model, layout: Layout, update_work: int) -> int:
    shapes = model.shapes(layout.x_shape)
    positions = math.prod(shapes[-1][:-1])  # each has a loss
    weights = sum(math.prod(parameter.shape) for parameter in model.parameters)
    # Reading a weight costs about as much as using it on 16 rows.
    work = 3 * (layout.rows * model.work(layout.x_shape) + 16 * weights) + update_work + 1
    limits = _ON_CPU if model.device == "cpu" else _ON_GPU
    most = min(
        limits.work // work,
        limits.rows // (layout.rows * positions),
        limits.forward_operations // (model.operations(layout.x_shape) + 1),
        limits.steps,
    )
    if layout.keeps_outputs:
        most = min(most, limits.outputs // (layout.rows * math.prod(shapes[-1])))
    return max(1, int(most))


class Step:
    """Fill the tables' first rows, `run`, then read `losses` and `outputs` on the device."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        state: Mapping[Parameter, Sequence[Array]],
        compiled: bool,
    ) -> None:
        assign = layout.update and layout.update.rule.assign
        self._updates = assign(model.layers, model.precision) if assign else {}
        self.capacity = _steps_a_run(model, layout, sum(u.work for u in self._updates.values()))
        xp = array_module(model.device)
        portion = layout.portion
        rank = None if portion is None else portion.recorder(xp, model.dtype, self.capacity)
        trains = layout.update is not None
        ops = rank or Recorder(xp, model.dtype, trains or layout.is_noisy, self.capacity)
        model.prepare(ops, compiled)
        if layout.is_noisy:  # so that no running statistic moves
            ops.frozen = {id(layer): layer for layer in reachable(model.layers)}
        self.indices, indices = ops.table((layout.rows, 1), np.int64)
        if portion is not None:
            indices = indices[portion.rows]
        self._sources = [Source(*column) for column in layout.columns]
        x, *targets = (ops.gather(source, indices) for source in self._sources)
        call = ops.training, layout.y_form, len(targets) > 1, trains
        self.trace = trace = model.trace(x.shape[0], layout.x_shape, *call)
        x = x.reshape(x.shape[0], *model.input_shape(layout.x_shape))
        trained = {parameter for parameter in model.changing if parameter.trainable}
        ends_in_trace = model.traced == len(model.layers)
        needs_output = layout.keeps_outputs or not ends_in_trace
        if trace is not None:
            trace.lower(ops, [x, *targets], needs_output, trained)
        values, backwards = model.forward(ops, x, trace) if needs_output else ([], [])
        if layout.checks_x:
            self.faults = model.record_faults(ops, x, values)
        if layout.keeps_outputs:
            self.outputs, kept = ops.results(values[-1].shape)
            ops.copy(values[-1], kept)
        if targets:
            if trace is not None and ends_in_trace:
                output = trace.head()
            else:
                shapes = model.shapes(layout.x_shape)
                output, backwards = model.ending.record(ops, values, backwards, shapes)
            losses, gradient = self._record_loss(ops, model, ops.contiguous(output), *targets)
        self._checks = [] if trace is None else trace.checks
        if layout.update is not None:
            if rank is not None:
                gradient = rank.weighted(gradient)
            for backward in reversed(backwards):
                gradient = backward(gradient)
            if trace is not None:
                trace.backward(gradient)
            ops.gradients = {p: value for p, value in ops.gradients.items() if p in trained}
            if rank is not None:
                self.losses = rank.add_up(losses, model.changing)
            self._record_update(ops, model, layout.update, state)

        self.rates, self.key_tables = ops.rates, ops.key_tables
        self._upload = ops.upload
        self.plan = _plan(model, ops.operations, compiled)

    def run(self, steps: int) -> None:
        self._upload(steps)
        self.plan.run(steps)
        for check in self._checks:
            check.require(steps)

    def run_one(self, row: int) -> None:
        """On the CPU, with that row of the tables."""
        self.plan.run(1, row)
        for check in self._checks:
            if check.table[row, 0, 0]:
                check.require(1, row)

    def loss(self, steps: int, rows: int | None = None) -> Array:
        """Summed over the first steps and rows: a float, or on a GPU one that may not be ready."""
        total = self.losses[:steps, :rows].sum(dtype=np.float64)
        return float(total) if isinstance(total, np.generic) else total

    def _record_loss(
        self, ops: Recorder, model: Model, output: Value, y: Value, weights: Value | None = None
    ) -> tuple[Value, Value]:
        """The loss of each row, and the output's gradient."""
        assert model.loss is not None
        terms = model.loss.terms_a_sample(output.shape[1:])
        self.losses, losses = ops.results((output.shape[0], terms))
        return losses, model.loss.apply(ops, output, y, weights, losses)

    def _record_update(
        self,
        ops: Recorder,
        model: Model,
        update: Update,
        state: Mapping[Parameter, Sequence[Array]],
    ) -> None:
        scales = {
            parameter: scale
            for layer in (reachable(model.layers) if model.rate_scales else ())
            if (scale := model.rate_scales.get(id(layer), 1)) != 1
            for parameter in layer._parameters.values()
        }
        count, columns = update.rule.coefficients + 2, {}
        self.coefficients: dict[float, np.ndarray] = {}
        """A table for each multiple of the learning rate."""
        for scale in dict.fromkeys([1, *scales.values()]):
            self.coefficients[scale], row = ops.table((1, count))
            columns[scale] = [row[:, column : column + 1] for column in range(count)]
        limit, l2 = columns[1][-2:]
        is_valid = None
        for check in self._checks if update.is_guarded else ():
            is_valid = ops.map(updates.unless_faulty, check.entry, is_valid or ops.scalar(1))
        gradients = {parameter: as_matrix(value) for parameter, value in ops.gradients.items()}
        if update.clips and gradients:
            factor = _clip_factor(ops, list(gradients.values()), limit)
            gradients = {
                parameter: ops.map(arithmetic.multiply, gradient, per_row=[factor])
                for parameter, gradient in gradients.items()
            }
        for parameter, gradient in gradients.items():
            arrays = (parameter.value, *state[parameter])
            kept = [ops.view(array).reshape(*gradient.shape) for array in arrays]
            formula, per_row = update.rule.formula, columns[scales.get(parameter, 1)][:-2]
            penalty = l2 if update.penalises and len(parameter.shape) > 1 else None
            guards = [*filter(None, (ops.gradient_counts.get(parameter), is_valid))]
            if parameter in self._updates:
                self._updates[parameter].record(ops, gradient, kept, per_row, penalty, guards)
                continue
            if penalty is not None:
                formula, per_row = updates.with_l2(formula), [*per_row, penalty]
            for uses in guards:
                formula, per_row = updates.only_if_used(formula), [*per_row, uses]
            ops.map(formula, gradient, *kept, per_row=per_row, out=kept)

    def bind(self, samples: Samples) -> None:
        data = dict(zip(self._sources, samples.matrices, strict=True))
        self.plan.prepare(data, thread_limit() if self.plan.can_use_threads else 1)


def _clip_factor(ops: Recorder, gradients: list[Value], limit: Value) -> Value:
    sums, start = ops.empty((sum(gradient.shape[0] for gradient in gradients), 1)), 0
    for gradient in gradients:
        ops.map(updates.sum_of_squares, gradient, out=[sums[start : start + gradient.shape[0]]])
        start += gradient.shape[0]
    return ops.map(updates.clip_factor, sums.reshape(1, -1), per_row=[limit])
