"""A rank's part in a step: its rows of the batch, and the one all-reduce."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.operations import ForeignCall, Resolve
from xpnn.backend.recorder import Recorder
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Value
from xpnn.distributed.job import job
from xpnn.parameter import Parameter
from xpnn_kernels.cpu.program import aligned_zeros
from xpnn_kernels.formulas import arithmetic

_ALIGNMENT = 64  # elements: whole cache lines, and what cuBLAS wants


class Portion(NamedTuple):
    """The rows that this rank takes, of a batch of `total`."""

    first: int
    size: int
    total: int

    @property
    def rows(self) -> slice:
        """A rank with none must still take the step, so it takes a row that counts for nothing."""
        return slice(self.first, self.first + self.size) if self.size else slice(0, 1)

    def recorder(self, xp: ModuleType, dtype: np.dtype, steps: int) -> "RankRecorder":
        return RankRecorder(xp, dtype, steps, self)


@dataclass(eq=False)
class AllReduce(ForeignCall):
    """Sum `flat` over the ranks, in place. `parts` are the tensors that lie in it."""

    is_a_call = True

    flat: Array
    parts: tuple[Tensor, ...]

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.parts

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.parts

    def reference(self, array: Resolve) -> None:
        job().add_up(self.flat)

    def in_c(self) -> list[int]:
        return job().add_up_in_c(self.flat)


class RankRecorder(Recorder):
    def __init__(self, xp: ModuleType, dtype: np.dtype, steps: int, portion: Portion) -> None:
        super().__init__(xp, dtype, True, steps)
        self._portion = portion
        self._fraction = self.scalar(portion.size / portion.total)

    def row_numbers(self, count: int) -> Value:
        """As in the whole batch, so that the ranks draw one process's masks and noise."""
        first, size, _ = self._portion
        start = first * (count // size) if size and count % size == 0 else 0
        return self.constant(start + np.arange(count)[:, None], np.uint32)

    def over_ranks(self, *numbers: Value) -> Sequence[Value]:
        counts = self.scalar(self._portion.size > 0)
        return self._reduced([self.map(arithmetic.multiply, one, counts) for one in numbers])

    def weighted(self, value: Value) -> Value:
        """From a mean over this rank's rows to its part of the mean over the batch."""
        return self.map(arithmetic.multiply, value, per_row=[self._fraction])

    def add_up(self, losses: Value, parameters: Sequence[Parameter]) -> Array:
        """Sum the gradients, the loss and layers' statistics. Returns the table of that loss."""
        kept = [parameter for parameter in parameters if not parameter.trainable]
        statistics = [self.weighted(self.read(parameter).reshape(1, -1)) for parameter in kept]
        loss = self.sum_columns(
            arithmetic.multiply, losses.reshape(-1, 1), per_row=[self._fraction]
        )
        parts = [loss, *statistics, *self.gradients.values(), *self.gradient_counts.values()]
        sums = iter(self._reduced(parts))
        loss = next(sums)
        for parameter in kept:
            self.write(parameter, next(sums))
        self.gradients = {parameter: next(sums) for parameter in self.gradients}
        self.gradient_counts = {parameter: next(sums) for parameter in self.gradient_counts}
        table, entry = self.results((1, 1))
        self.copy(loss, entry)
        return table

    def _reduced(self, values: list[Tensor]) -> list[Tensor]:
        """A temporary is given its memory in the flat buffer, so that nothing need copy it in."""
        starts = np.cumsum([0, *(v.size + -v.size % _ALIGNMENT for v in values)]).tolist()
        flat = (aligned_zeros if self.xp is np else self.xp.zeros)(starts[-1], self.dtype)
        parts = []
        for value, start in zip(values, starts, strict=False):
            part = value
            if not value.buffer.is_temporary or value.size != value.buffer.size:
                part = self.empty(value.shape)
                self.copy(value, part)
            part.buffer.storage, part.buffer.is_temporary = flat[start : start + part.size], False
            parts.append(part)
        self.emit(AllReduce(flat, tuple(parts)))
        return parts
