"""A recorded step on a GPU."""

import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast

import cupy
import numpy as np

from xpnn.backend.arena import allocate
from xpnn.backend.arrays import Array
from xpnn.backend.cuda import stages
from xpnn.backend.cuda.cards import first_line
from xpnn.backend.cuda.cublas import WORKSPACE_BYTES
from xpnn.backend.cuda.driver import Driver, KernelError, current_driver
from xpnn.backend.cuda.lowering import Lowered, lower
from xpnn.backend.cuda.products import Gemm
from xpnn.backend.cuda.schedule import schedule
from xpnn.backend.cuda.segment import GraphSegment
from xpnn.backend.cuda.stages import Task, Tuning
from xpnn.backend.fusion import drop_unused
from xpnn.backend.operations import Operation, Source
from xpnn.backend.plan import BasePlan, ReferenceSegment, Segment
from xpnn.backend.recorder import Recorder
from xpnn_kernels.formulas.activations import softmax


class CudaPlan(BasePlan):
    """With no `tuning`, every operation runs as its reference form, on CuPy."""

    def __init__(
        self, operations: list[Operation], dtype: np.dtype, precision: str, tuning: Tuning | None
    ) -> None:
        operations = drop_unused(operations)
        parts: Sequence[Lowered] = operations if tuning is None else lower(operations, tuning)
        super().__init__(operations, allocate(parts, cupy))
        needs_cublas = any(isinstance(part, Gemm) for part in parts)
        workspace = cupy.empty(WORKSPACE_BYTES, np.uint8) if needs_cublas else None

        def segment(is_compiled: bool, run: list[Any]) -> Segment:
            if not is_compiled:
                return ReferenceSegment(run)
            entries = schedule(run, dtype, cast(Tuning, tuning).threads)
            return GraphSegment(entries, current_driver(), precision, workspace)

        runs = groupby(parts, lambda part: isinstance(part, Task))
        self._segments = [segment(is_compiled, list(run)) for is_compiled, run in runs]
        self._last_use = cupy.cuda.get_current_stream().record()

    def prepare(self, data: dict[Source, Array], thread_limit: int) -> None:
        # Its last user may have been a thread with another stream.
        cupy.cuda.get_current_stream().wait_event(self._last_use)
        super().prepare(data, thread_limit)

    def release(self) -> None:
        super().release()
        self._last_use = cupy.cuda.get_current_stream().record()


def make_plan(
    operations: list[Operation], dtype: np.dtype, precision: str, compiled: bool
) -> CudaPlan:
    """On the current card: with kernels if they work there, and else without."""
    driver = current_driver()
    if compiled:
        _check_once(driver)
    if compiled and driver.fault is None:
        try:
            return CudaPlan(operations, dtype, precision, stages.tuning_for(dtype))
        except KernelError as error:
            _give_up(driver, str(error))
    return CudaPlan(operations, dtype, precision, None)


def _give_up(driver: Driver, reason: str) -> None:
    driver.fault = reason
    warnings.warn(
        f"xpnn's GPU kernels cannot be used ({reason}), so each operation runs by itself on CuPy, "
        "which is much slower. pip install 'xpnn[cuda13]' or 'xpnn[cuda12]' brings their compiler.",
        RuntimeWarning,
        stacklevel=2,
    )


def _check_once(driver: Driver) -> None:
    """A toolkit, driver and card that do not suit each other must not get as far as the weights."""
    with driver.lock:
        if driver.is_checked:
            return
        try:
            fault = None if _gives_known_answer() else "a trial gave a wrong answer"
        except MemoryError:
            raise
        except Exception as error:
            fault = str(error) if isinstance(error, KernelError) else first_line(error)
        driver.is_checked = True
        if fault is not None:
            _give_up(driver, fault)


def _gives_known_answer() -> bool:
    """A product of each kind and a formula: launched, then captured, then replayed."""
    dtype, random = np.dtype(np.float32), np.random.default_rng(0)
    first, second = random.normal(size=(5, 7)), random.normal(size=(7, 2))
    ops = Recorder(cupy, dtype, training=False)
    (inputs, x), (outputs, y) = ops.table((3, 5)), ops.results((3, 2))
    ops.map(softmax, ops.matmul(ops.matmul(x, ops.constant(first)), ops.constant(second)), out=[y])
    plan = CudaPlan(
        ops.operations, dtype, "full", stages.tuning_for(dtype)._replace(most_own_work=50)
    )
    plan.prepare({}, 1)
    for _ in range(3):
        inputs[...] = random.normal(size=inputs.shape)
        ops.upload(1)
        plan.run(1)
        if not np.allclose(outputs.get(), softmax(inputs @ first @ second), atol=1e-2):
            return False
    return True
