"""The shortcut for predicting a few compressed sparse rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from xpnn.backend.sparse import MOST_STORED, is_mostly_zeros
from xpnn.data.fields import Packed
from xpnn.data.samples import Samples
from xpnn.runtime.compiled import CompiledCall, Signature
from xpnn.runtime.runner import Runner

_MOST_ROWS, _MOST_VALUES = 64, 1 << 14


class SparsePrediction(CompiledCall):
    """It stays bound to a matrix of its own, with room for the stored values of later calls."""

    def __init__(self, runner: Runner, samples: Samples) -> None:
        (rows, cols), model = samples.x.shape, runner.model
        room = min(_MOST_VALUES, int(MOST_STORED * rows * cols))
        starts = np.r_[np.zeros(rows), room].astype(np.int32)
        parts = np.zeros(room, model.dtype), np.zeros(room, np.int32), starts
        self._samples = replace(samples, x=type(samples.x)(parts, (rows, cols)))
        signature = Signature(rows, self._samples.form, keeps_outputs=True)
        super().__init__(model, signature, runner.state, capacity=1)
        self.indices[0, :, 0] = np.arange(rows)
        self.bind(self._samples, threads=1)
        self._run = self.plan.first_step()
        self._output = self.results.reshape(rows, *model.output_shape(samples.x_shape))

    @staticmethod
    def suits(runner: Runner, samples: Samples) -> bool:
        outline = runner.model.outline(samples.x_shape)
        return (
            runner.is_self_contained
            and outline.only_multiplies_input
            and not isinstance(outline.shapes[-1], Packed)
            and len(samples) <= _MOST_ROWS
            and is_mostly_zeros(samples.x, needs_gradient=False)
        )

    @np.errstate(all="ignore")
    def answer(self, x: Any) -> np.ndarray | None:
        """None if the general path should look at x. The kernels trust what passes here."""
        own, columns, starts = self._samples.x, x.indices, x.indptr.tolist()
        count = len(columns)
        if not (
            0 < count <= len(own.data)
            and (starts[0], starts[-1], len(x.data)) == (0, count, count)
            and len(starts) == len(own.indptr)
            and starts == sorted(starts)
            and 0 <= columns[columns.argmin()] <= columns[columns.argmax()] < own.shape[1]
        ):
            return None
        values = own.data[:count]
        values[...], own.indices[:count], own.indptr[...] = x.data, columns, x.indptr
        if not values.dot(values) < math.inf:
            return None
        self._run()
        return None if any(check.table.any() for check in self.checks) else self._output.copy()
