"""Copies of the weights and the optimizer's state, and going back to them."""

import contextlib
import copy
import operator
import time
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, beside, get_array_module, lies_on_gpu
from xpnn.backend.table_rows import Journal
from xpnn.layers.tree import members, own_values
from xpnn.runtime.model import Model
from xpnn.runtime.state import TrainingState

_SMALL = 1 << 13  # elements; a NumPy call on fewer is mostly overhead
_SMALL_ON_GPU = 1 << 20

# Ctrl-C can land in the middle of a step, so it goes back to a snapshot too. Inside a long epoch
# one is taken for it this often, unless they would then take more than this part of the time.
_SECONDS_BETWEEN_SNAPSHOTS = 0.1
_TIME_FOR_SNAPSHOTS = 0.005
_SCATTERED_BYTES_A_SECOND = 2e9


def is_finite(value: Any) -> bool:
    if type(value) is np.ndarray:  # half the overhead of `all`, which tells in a short epoch
        return np.count_nonzero(np.isfinite(value)) == value.size
    if isinstance(value, list | tuple | dict):
        return all(map(is_finite, members(value)))
    return bool(get_array_module(value).isfinite(value).all())


class _Arrays:
    """Contiguous arrays on one device. The small ones are copied and checked as one."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        flat = [array.reshape(-1) for array in arrays]
        self._is_on_gpu = bool(flat) and lies_on_gpu(flat[0])
        most = _SMALL_ON_GPU if self._is_on_gpu else _SMALL
        small = [array for array in flat if array.size <= most]
        self._groups = [[array] for array in flat if array.size > most] + [small] * bool(small)
        self._join = get_array_module(flat[0]).concatenate if flat else np.concatenate

    def copies(self, spare: Sequence[Array] = ()) -> list[Array]:
        """They may take over earlier ones, since fresh memory costs several times the copy."""
        copies = []
        for group, old in zip_longest(self._groups, spare):
            if is_reused := old is not None and len(group) == 1:
                old[...] = group[0]
            copies.append(old if is_reused else self._join(group))
        return copies

    def restore(self, copies: list[Array]) -> None:
        for group, rest in zip(self._groups, copies, strict=True):
            for array in group:
                array[...], rest = rest[: array.size], rest[array.size :]

    def are_finite(self) -> Any:
        """A bool, or on a GPU one that may not be ready."""
        groups = (self._join(one) if one[1:] else one[0] for one in self._groups)
        if self._is_on_gpu:
            return reduce(operator.and_, (np.isfinite(group).all() for group in groups))
        return all(map(is_finite, groups))


class Undeclared:
    """A copy of what users' layers may be training without having declared it."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.saved = [(layer, copy.deepcopy(own_values(layer))) for layer in layers]

    def restore(self) -> None:
        for layer, values in self.saved:
            vars(layer).update(copy.deepcopy(values))

    def have_stayed_finite(self) -> bool:
        """A layer may hold infinities on purpose, such as a mask: only new ones count."""
        return not self.saved or all(
            is_finite(now) or not is_finite(before[name])
            for layer, before in self.saved
            for name, now in own_values(layer).items()
            if name in before
        )


class Weights:
    """A copy of a model's weights, which outlasts a change of their arrays or their device."""

    def __init__(self, model: Model) -> None:
        self.declared = {parameter: parameter.value.copy() for parameter in model.parameters}
        self.undeclared = Undeclared(model.users_layers)

    def restore(self) -> None:
        for parameter, saved in self.declared.items():
            parameter.value[...] = beside(saved, parameter.value)
        self.undeclared.restore()


class _ChangedRows:
    """With a journal of all that has changed, a copy of a table need hold only those rows."""

    def __init__(self, journal: Journal) -> None:
        self._rows, self._has_fault = journal.rows, journal.header["has_fault"].copy()
        self._copies = [table.take(self._rows, axis=0) for table in journal.tables]

    def restore(self, journal: Journal) -> None:
        journal.header["has_fault"] = self._has_fault
        for table, rows in zip(journal.tables, self._copies, strict=True):
            table[self._rows] = rows


def _has_stayed_finite(journal: Journal) -> bool:
    """A step that lists its rows looks at them. One that does not has saved them all."""
    is_whole = len(journal.rows) == len(journal.saved)
    return not journal.header["has_fault"][0] and (not is_whole or is_finite(journal.tables))


class _Snapshot:
    _arrays: _Arrays
    _copies: list[Array]

    def __init__(
        self, model: Model, state: TrainingState, arrays: _Arrays, spent: "_Snapshot | None"
    ) -> None:
        spare = spent._copies if spent is not None and spent._arrays is arrays else ()
        self._state, self._fields, self._clock = state, vars(state).copy(), vars(state.clock).copy()
        self._arrays, self._copies = arrays, arrays.copies(spare)
        self.undeclared, self.journals = Undeclared(model.users_layers), model.journals
        self._changed = {one: _ChangedRows(one) for one in self.journals.values() if len(one.rows)}

    def restore(self) -> None:
        self._arrays.restore(self._copies)
        for journal in self.journals.values():
            journal.undo()
        for journal, rows in self._changed.items():
            rows.restore(journal)
        self.undeclared.restore()
        vars(self._state).update(self._fields)
        vars(self._state.clock).update(self._clock)


class Rollback:
    """Makes a stretch of training all or nothing: `begin`, then `commit` or `undo`."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._start: _Snapshot | None = None
        self._spent: _Snapshot | None = None
        self._gathered_from: tuple[object, object] = None, None

    def _arrays(self) -> _Arrays:
        model, slots = self._model, self._state.slots
        if self._gathered_from[0] is not model or self._gathered_from[1] is not slots:
            logged = set(model.sparse_tables if model.device == "cpu" else ())
            values = (one.value for one in model.parameters if one not in logged)
            kept = (array for one in slots if one not in logged for array in slots[one])
            self._gathered = _Arrays([*values, *kept])
            self._gathered_from = model, slots
        return self._gathered

    def _take_snapshot(self) -> _Snapshot:
        start = time.monotonic()
        spent, self._spent = self._spent, None
        self._recent = _Snapshot(self._model, self._state, self._arrays(), spent)
        wait = max(_SECONDS_BETWEEN_SNAPSHOTS, (time.monotonic() - start) / _TIME_FOR_SNAPSHOTS)
        self._next_snapshot, self._last_snapshot = start + wait, start
        return self._recent

    def begin(self, model: Model) -> None:
        """Nothing happens if a stretch has begun already."""
        self._model = model
        if self._start is None:
            self.first_step = self._state.clock.steps
            for journal in model.journals.values():
                journal.clear()
            model.journals.is_open[0] = True
            self._start = self._take_snapshot()

    def between_steps(self) -> None:
        if (now := time.monotonic()) > self._next_snapshot:
            journals = self._model.journals.values()
            size = sum(len(one.rows) * table[0].nbytes for one in journals for table in one.tables)
            if size / _SCATTERED_BYTES_A_SECOND < (now - self._last_snapshot) * _TIME_FOR_SNAPSHOTS:
                self._take_snapshot()

    def is_finite(self) -> Any:
        """A bool, or on a GPU one that may not be ready."""
        assert self._start is not None
        return (
            self._start.undeclared.have_stayed_finite()
            and all(map(_has_stayed_finite, self._start.journals.values()))
            and self._arrays().are_finite()
        )

    def commit(self) -> None:
        start, self._start = self._start, None
        if start is not None:
            start.journals.is_open[0], self._spent = False, start

    def undo(self, keeps_recent: bool = False) -> None:
        """Go back to the start, or only to the most recent snapshot if that one is finite."""
        while self._start is not None:
            with contextlib.suppress(KeyboardInterrupt):  # a second one must not leave it half done
                if keeps_recent:
                    self._recent.restore()
                if not (keeps_recent and self.is_finite()):
                    self._start.restore()
                self.commit()
