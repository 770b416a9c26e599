"""One step, recorded for one layout of batch: from gathering rows to updating weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpnn.backend.arrays import Array, Shape, is_sparse
from xpnn.backend.operations import Source, Value
from xpnn.backend.ops import as_matrix
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder
from xpnn.backend.threads import thread_limit
from xpnn.data.samples import Samples
from xpnn.optimizers import Rule
from xpnn.parameter import Parameter
from xpnn.training.model import Model
from xpnn_kernels.formulas import arithmetic, updates

# A run of steps stays in compiled code, deaf to Ctrl-C, for at most about this many multiply-adds.
_WORK_A_RUN = 2e9
_ROWS_A_RUN = 1 << 15
_STEPS_A_RUN = 2048
_OUTPUTS_A_RUN = 1 << 18


class Update(NamedTuple):
    rule: Rule
    clips: bool
    penalises: bool


class Layout(NamedTuple):
    """All that a recording depends on, beside the model."""

    rows: int
    x_shape: Shape
    columns: tuple[tuple[np.dtype, int, bool], ...]
    """The dtype, width and sparseness of x, then of y and the weights where there are any."""
    update: Update | None = None
    keeps_outputs: bool = False

    @classmethod
    def of(
        cls, samples: Samples, rows: int, update: Update | None = None, keeps_outputs: bool = False
    ) -> "Layout":
        columns = tuple([(m.dtype, m.shape[1], is_sparse(m)) for m in _matrices(samples)])
        return cls(rows, samples.x_shape, columns, update, keeps_outputs)


def _matrices(samples: Samples) -> list[Array]:
    return [matrix for matrix in (samples.x, samples.y, samples.weights) if matrix is not None]


def _steps_a_run(model: Model, layout: Layout) -> int:
    shapes = model.shapes(layout.x_shape)
    positions = max(math.prod(shape[:-1]) for shape in shapes)
    weights = sum(math.prod(parameter.shape) for parameter in model.parameters)
    # Reading a weight costs about as much as using it on 16 rows.
    work = 3 * (layout.rows * model.work(layout.x_shape) + 16 * weights) + 1
    most = min(_WORK_A_RUN // work, _ROWS_A_RUN // (layout.rows * positions), _STEPS_A_RUN)
    if layout.keeps_outputs:
        most = min(most, _OUTPUTS_A_RUN // (layout.rows * math.prod(shapes[-1])))
    return max(1, int(most))


class Step:
    """Fill the tables' first rows, run the plan, then read `losses` and `outputs`."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        state: Mapping[Parameter, Sequence[Array]],
        compiled: bool,
    ) -> None:
        self.capacity = _steps_a_run(model, layout)
        ops = Recorder(np, model.dtype, layout.update is not None, self.capacity)
        self.indices, indices = ops.table((layout.rows, 1), np.int64)
        self._sources = [Source(*column) for column in layout.columns]
        x, *targets = (ops.gather(source, indices) for source in self._sources)
        x = x.reshape(layout.rows, *model.input_shape(layout.x_shape))
        values, backwards = model.forward(ops, x)

        if layout.keeps_outputs:
            self.outputs, kept = ops.table(values[-1].shape)
            ops.copy(values[-1], kept)
        if targets:
            if model.loss_absorbs_last_layer:
                del values[-1], backwards[-1]
            gradient = self._record_loss(ops, model, ops.contiguous(values[-1]), *targets)
        if layout.update is not None:
            for backward in reversed(backwards):
                gradient = backward(gradient)
            self._record_update(ops, layout.update, state)

        self.rates, self.key_tables = ops.rates, ops.key_tables
        self.plan = Plan(ops.operations, compiled)

    def _record_loss(
        self, ops: Recorder, model: Model, output: Value, y: Value, weights: Value | None = None
    ) -> Value:
        assert model.loss is not None
        terms = model.loss.terms_a_sample(output.shape[1:])
        self.losses, losses = ops.table((output.shape[0], terms))
        return model.loss.apply(ops, output, y, weights, losses)

    def _record_update(
        self, ops: Recorder, update: Update, state: Mapping[Parameter, Sequence[Array]]
    ) -> None:
        count = update.rule.coefficients + 2
        self.coefficients, row = ops.table((1, count))
        *coefficients, limit, l2 = (row[:, column : column + 1] for column in range(count))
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
            formula, per_row = update.rule.formula, coefficients
            if update.penalises and len(parameter.shape) > 1:
                formula, per_row = updates.with_l2(formula), [*coefficients, l2]
            ops.map(formula, gradient, *kept, per_row=per_row, out=kept)

    def bind(self, samples: Samples) -> None:
        data = dict(zip(self._sources, _matrices(samples), strict=True))
        self.plan.prepare(data, thread_limit() if self.plan.can_use_threads else 1)


def _clip_factor(ops: Recorder, gradients: list[Value], limit: Value) -> Value:
    sums, start = ops.empty((sum(gradient.shape[0] for gradient in gradients), 1)), 0
    for gradient in gradients:
        ops.map(updates.sum_of_squares, gradient, out=[sums[start : start + gradient.shape[0]]])
        start += gradient.shape[0]
    return ops.map(updates.clip_factor, sums.reshape(1, -1), per_row=[limit])
