"""A recorded step on a GPU."""

import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import cupy
import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.cuda import stages
from xpnn.backend.cuda.cards import FALLBACK, INSTALL, first_line, is_full
from xpnn.backend.cuda.cublas import WORKSPACE_BYTES
from xpnn.backend.cuda.driver import Driver, KernelError, current_driver
from xpnn.backend.cuda.lowering import Lowered, lower
from xpnn.backend.cuda.memory import lay_out
from xpnn.backend.cuda.products import Gemm
from xpnn.backend.cuda.schedule import Entry, schedule, unnested
from xpnn.backend.cuda.segment import GraphSegment
from xpnn.backend.cuda.stages import Task, Tuning
from xpnn.backend.fusion import drop_unused
from xpnn.backend.operations import Operation, Source
from xpnn.backend.plan import BasePlan, ReferenceSegment
from xpnn.backend.recorder import Recorder
from xpnn_kernels.formulas.activations import softmax


def _allocate(entries: Sequence[Entry | Operation]) -> Array:
    starts, size = lay_out(entries)
    arena = cupy.zeros(size, np.uint8)
    for buffer, start in starts.items():
        end = start + buffer.size * buffer.dtype.itemsize
        buffer.storage = arena[start:end].view(buffer.dtype)
    return arena


class CudaPlan(BasePlan):
    """With no `tuning`, every operation runs as its reference form, on CuPy."""

    def __init__(
        self, operations: list[Operation], dtype: np.dtype, precision: str, tuning: Tuning | None
    ) -> None:
        operations = drop_unused(operations)
        parts: Sequence[Lowered] = operations if tuning is None else lower(operations, tuning)
        runs: list[tuple[bool, list[Any]]] = []
        for is_compiled, group in groupby(parts, lambda part: isinstance(part, Task)):
            run: list[Any] = list(group)
            if is_compiled and tuning is not None:
                run = schedule(run, dtype, tuning.threads)
            runs.append((is_compiled, run))
        entries = [entry for _, run in runs for entry in run]
        super().__init__(operations, _allocate(entries))
        needs_cublas = any(isinstance(entry, Gemm) for entry in unnested(entries))
        workspace = cupy.empty(WORKSPACE_BYTES, np.uint8) if needs_cublas else None
        self._segments = [
            GraphSegment(run, current_driver(), precision, workspace)
            if is_compiled
            else ReferenceSegment(run)
            for is_compiled, run in runs
        ]
        left = {type(one) for one in entries if isinstance(one, Operation) and not one.is_a_call}
        if tuning is not None and left:
            names = " and ".join(sorted(kind.__name__ for kind in left))
            _warn(f"for this {names} (there is none for it), so it runs by itself on CuPy")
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
            return CudaPlan(operations, dtype, precision, stages.tuning_for(dtype, precision))
        except KernelError as error:  # which says nothing of other networks' kernels
            _warn_of(error, driver)
    return CudaPlan(operations, dtype, precision, None)


def _warn(sequel: str) -> None:
    warnings.warn(f"{FALLBACK} {sequel}, which is much slower.", RuntimeWarning, stacklevel=2)


def _warn_of(error: Exception, driver: Driver) -> None:
    """Once for each reason, unless the warning is made an error."""
    reason = str(error) if isinstance(error, KernelError) else first_line(error)
    if reason not in driver.reported:
        cure = f"; {INSTALL} brings their compiler" if _lacks_compiler(error.__cause__) else ""
        _warn(f"({reason}{cure}), so each operation runs by itself on CuPy")
        driver.reported.add(reason)


def _lacks_compiler(error: BaseException | None) -> bool:
    """numba-cuda's and cuda-pathfinder's own errors cannot be imported where they are missing."""
    missing = "NvvmSupportError", "DynamicLibNotFoundError"
    return isinstance(error, ImportError) or type(error).__name__ in missing


def _check_once(driver: Driver) -> None:
    """A toolkit, driver and card that do not suit each other must not get as far as the weights.

    A card that is full gives no verdict, so it is tried again.
    """
    with driver.lock:
        if not driver.is_checked:
            try:
                if not _gives_known_answer():
                    driver.fault = KernelError("a trial gave a wrong answer")
            except Exception as error:
                if is_full(error):
                    raise
                driver.fault = error.with_traceback(None)
            driver.is_checked = True
        if driver.fault is not None:
            _warn_of(driver.fault, driver)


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
