"""Predicting a few rows at a time, where Python's overhead is most of the cost."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xpnn.backend.arena import allocate
from xpnn.backend.arrays import Array, Shape
from xpnn.backend.cpu.maps import formula_kernel
from xpnn.backend.cpu.segment import CompiledSegment
from xpnn.backend.fusion import drop_unused, fuse
from xpnn.backend.operations import Source
from xpnn.backend.recorder import Recorder
from xpnn.layers.base import BaseLayer
from xpnn.runtime.model import Model
from xpnn_kernels.expression import Operand, trace
from xpnn_kernels.formulas import arithmetic

_MOST_WORK = 2_000_000  # multiply-adds; more is worth a second thread
_CALLS_BEFORE_RECORDING = 3
_MOST_SHAPES = 32


Lane = TypeVar("Lane")


class Lanes(dict[Hashable, Lane]):
    """A recorded call for each shape that comes often. Pop one to keep other threads from it."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()

    def count(self, key: Hashable, record: Callable[[], Lane | None]) -> None:
        """`record` may decline, and is then not asked again while the shape keeps coming."""
        self._calls[key] = self._calls.pop(key, 0) + 1
        if len(self._calls) > _MOST_SHAPES:  # forget the one that came longest ago
            self._calls.pop(next(iter(self._calls)), None)
        if self._calls[key] >= _CALLS_BEFORE_RECORDING and key not in self:
            if (lane := record()) is None:
                self._calls[key] = -sys.maxsize
            else:
                self._calls[key], self[key] = 0, lane
            if len(self) > _MOST_SHAPES:
                self.pop(next(iter(self)), None)


class _Lane(NamedTuple):
    """A forward pass from one fixed array to another."""

    x: np.ndarray
    run: Callable[[], None]
    faults: memoryview
    """Zeros, unless x holds something that is not finite."""
    output: np.ndarray
    segment: CompiledSegment
    trace: Any


def _record(model: Model, like: np.ndarray, output_shape: Shape) -> _Lane | None:
    """None if each call needs more done for it: keys for its noise, or a look at its indices."""
    ops, rows = Recorder(np, model.dtype, training=False), len(like)
    staged = np.zeros(like.shape, like.dtype)
    source = Source(like.dtype, like[0].size, data=staged.reshape(rows, -1))
    order, indices = ops.table((rows, 1), np.int64)
    order[0, :, 0] = np.arange(rows)
    x = ops.gather(source, indices)
    output = np.zeros(output_shape, model.dtype)
    x = x.reshape(rows, *model.input_shape(like.shape[1:]))
    model.prepare(ops)
    if (trace := model.trace(rows, like.shape[1:])) is not None:
        trace.lower(ops, [x], wants_output=True)
    values, _ = model.forward(ops, x, trace)
    if ops.key_tables or (trace and trace.checks):
        return None
    faults = model.record_faults(ops, x, values)
    ops.copy(values[-1], ops.view(output).reshape(*values[-1].shape))
    operations = fuse(drop_unused(ops.operations))
    allocate(operations, reuses=True)
    segment = CompiledSegment(operations, parts=1, step=operations)
    segment.rebind()
    return _Lane(staged, segment.program.run_once, faults.reshape(-1).data, output, segment, trace)


class Server:
    """Answers shapes of input that it has seen before, with one compiled call and two copies."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._lanes: Lanes[_Lane] = Lanes()

    def answer(self, x: Any, layers: list[BaseLayer]) -> Array | None:
        """None for anything unusual, which the general path then deals with."""
        if type(x) is not np.ndarray or not self.model.is_untouched(layers):
            return None
        key = x.shape, x.dtype
        lane = self._lanes.pop(key, None)
        if lane is None:
            return None
        staged, run, faults, output, _, trace = lane
        if trace is not None and not self.model.still_has(trace):
            return None
        staged[...] = x
        run()
        result = None if any(faults) else output.copy()
        self._lanes[key] = lane
        return result

    def learn(self, x: Any, output: Array) -> None:
        """Note a prediction that the general path made."""
        # Loaded now, so that no shape of input is the cause of a compilation.
        formula_kernel(trace(arithmetic.nan_unless_finite, (Operand(self.model.dtype, False),)))
        if (
            not type(x) is type(output) is np.ndarray
            or x.dtype not in (np.float32, np.float64)
            or len(x) * self.model.work(x.shape[1:]) > _MOST_WORK
        ):
            return
        self._lanes.count((x.shape, x.dtype), lambda: _record(self.model, x, output.shape))
