"""The optimizer's part in a step: its operations, and the numbers that change from step to step."""

from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.recorder import Recorder
from xpnn.backend.views import Value, as_matrix
from xpnn.checks import is_built_in
from xpnn.layers.tree import reachable
from xpnn.optimizers import Optimizer, Rule
from xpnn.parameter import Parameter
from xpnn.runtime.lazy import UsedRows
from xpnn.runtime.model import Model
from xpnn.runtime.state import TrainingState, is_users_schedule
from xpnn_kernels.formulas import arithmetic, updates

_STEPS_AHEAD = 256  # their coefficients cost little more to compute than one step's


class UpdateKind(NamedTuple):
    """What a recording depends on, of an optimizer."""

    rule: Rule
    clips: bool
    penalises: bool
    is_guarded: bool
    """Whether a step that finds bad input leaves the weights alone, as nothing will undo it."""

    @classmethod
    def of(cls, optimizer: Optimizer, is_guarded: bool) -> "UpdateKind":
        return cls(optimizer.rule, optimizer.clip_norm is not None, optimizer.l2 > 0, is_guarded)


class Update:
    def __init__(self, model: Model, kind: UpdateKind, state: TrainingState) -> None:
        self._model, self._kind, self._state, self._slots = model, kind, state, state.slots
        assign = kind.rule.assign
        self._special = assign(model.layers, model.precision) if assign else {}
        self.work = sum(update.work for update in self._special.values())
        self._filled = range(0)
        """The steps that the tables hold, from their first row."""
        self._filled_for: Any = None

    def record(self, ops: Recorder, faults: list[Value], listed: dict[Parameter, Value]) -> None:
        """Of `ops.gradients`. Each of `faults` is a number, which is zero if the input is good.

        `listed` numbers the rows of each gradient that has only some of its table's.
        """
        model, kind = self._model, self._kind
        self._rates, self._key_tables = ops.rates, ops.key_tables
        scales = {
            parameter: scale
            for layer in (reachable(model.layers) if model.rate_scales else ())
            if (scale := model.rate_scales.get(id(layer), 1)) != 1
            for parameter in layer._parameters.values()
        }
        count, columns = kind.rule.coefficients + 2, {}
        self._coefficients: dict[tuple[float, bool], np.ndarray] = {}
        """A table for each multiple of the learning rate, and others for sparse tables."""
        keys = {p: (scales.get(p, 1), p in model.sparse_tables) for p in ops.gradients}
        for key in dict.fromkeys([(1, False), *keys.values()]):
            self._coefficients[key], row = ops.table((1, count))
            columns[key] = [row[:, column : column + 1] for column in range(count)]
        limit, l2 = columns[1, False][-2:]
        is_valid = None
        for fault in faults if kind.is_guarded else ():
            is_valid = ops.map(updates.unless_faulty, fault, is_valid or ops.scalar(1))
        gradients = {parameter: as_matrix(value) for parameter, value in ops.gradients.items()}
        if kind.clips and gradients:
            factor = _clip_factor(ops, list(gradients.values()), limit)
            gradients = {
                parameter: ops.map(arithmetic.multiply, gradient, per_row=[factor])
                for parameter, gradient in gradients.items()
            }
        for parameter, gradient in gradients.items():
            arrays = (parameter.value, *self._slots[parameter])
            kept = [ops.view(array).reshape(-1, gradient.shape[1]) for array in arrays]
            penalty = l2 if kind.penalises and len(parameter.shape) > 1 else None
            guards = [*filter(None, (ops.gradient_counts.get(parameter), is_valid))]
            record = self._special[parameter].record if parameter in self._special else self._apply
            per_row = columns[keys[parameter]][:-2]
            if parameter in model.sparse_tables:
                journal = model.journals.of(parameter, arrays) if model.device == "cpu" else None
                rows = UsedRows(ops, kept, listed.get(parameter), journal)
                record(ops, gradient, rows.kept, per_row, penalty, guards)
                rows.store()
            else:
                record(ops, gradient, kept, per_row, penalty, guards)

    def _apply(
        self,
        ops: Recorder,
        gradient: Value,
        kept: list[Value],
        per_row: list[Value],
        l2: Value | None,
        guards: list[Value],
    ) -> None:
        formula = self._kind.rule.formula
        if l2 is not None:
            formula, per_row = updates.with_l2(formula), [*per_row, l2]
        for uses in guards:
            formula, per_row = updates.only_if_used(formula), [*per_row, uses]
        ops.map(formula, gradient, *kept, per_row=per_row, out=kept)

    @property
    def has_current_slots(self) -> bool:
        return self._slots is self._state.slots

    def filled_row(self, count: int) -> int | None:
        """The tables' row for the next step, if they hold `count` steps from there."""
        state, filled = self._state, self._filled
        step = state.clock.steps
        is_filled = filled.start <= step <= filled.stop - count and self._slots is state.slots
        return step - filled.start if is_filled and self._filled_for == self._basis() else None

    def _basis(self) -> tuple[Any, ...]:
        """All that the tables depend on, beside the count of steps."""
        state = self._state
        optimizer, clock = state.optimizer, state.clock
        return vars(optimizer), type(optimizer), clock.rule_start, clock.schedule_start, state.seed

    def fill(self, count: int, rows: int) -> int:
        """See that the tables hold the next steps, of batches that size. Returns the first row."""
        if (row := self.filled_row(count)) is not None:
            return row
        state, self._filled = self._state, range(0)
        optimizer, clock = state.optimizer, state.clock
        # A user's code may give another answer later, and a GPU's graphs start at the first row.
        is_foreseeable = is_built_in(optimizer) and not is_users_schedule(optimizer.lr)
        if looks_ahead := is_foreseeable and self._model.device == "cpu":
            count = max(count, min(_STEPS_AHEAD, len(self._rates)))
        rates = optimizer.rates(clock.steps - clock.schedule_start, count)
        first = clock.steps - clock.rule_start + 1
        numbers = np.arange(first, first + count, dtype=float)
        extras = optimizer.clip_norm or 0, optimizer.penalty(rows)
        for (scale, is_lazy), table in self._coefficients.items():
            of_steps = optimizer.lazy_coefficients if is_lazy else optimizer.coefficients
            coefficients = of_steps(rates * scale, numbers)
            for column, values in enumerate((*coefficients, *extras)):
                table[:count, 0, column] = values
        self._rates[:count, 0, 0] = rates
        for use, table in enumerate(self._key_tables):
            table[:count, 0, 0] = state.noise_keys(use, count)
        settings, *others = self._basis()
        if looks_ahead and not any(isinstance(one, np.ndarray) for one in settings.values()):
            copied = {name: [*one] if type(one) is list else one for name, one in settings.items()}
            self._filled, self._filled_for = (
                range(clock.steps, clock.steps + count),
                (copied, *others),
            )
        return 0


def _clip_factor(ops: Recorder, gradients: list[Value], limit: Value) -> Value:
    sums, start = ops.empty((sum(gradient.shape[0] for gradient in gradients), 1)), 0
    for gradient in gradients:
        ops.map(updates.sum_of_squares, gradient, out=[sums[start : start + gradient.shape[0]]])
        start += gradient.shape[0]
    return ops.map(updates.clip_factor, sums.reshape(1, -1), per_row=[limit])
