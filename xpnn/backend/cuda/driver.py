"""One card's loaded kernels, cuBLAS handle and graph capture."""

import contextlib
import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import cupy

from xpnn.backend.cuda import cublas
from xpnn.backend.cuda.cards import first_line
from xpnn_kernels.cuda.kernel import ENTRY, Kernel
from xpnn_kernels.cuda.library import machine_code


class KernelError(Exception):
    """A kernel could not be compiled or loaded."""


class Driver:
    def __init__(self, number: int) -> None:
        digits = cupy.cuda.Device(number).compute_capability
        self._capability = int(digits[:-1]), int(digits[-1])
        self._functions: dict[Kernel, Any] = {}
        self.lock = threading.RLock()
        """Hold it to queue work, since all threads share the handle and the capturing stream."""
        self.is_checked = False
        self.fault: str | None = None
        """Why its kernels are not to be used."""

    def function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            try:
                module = cupy.cuda.Module()
                module.load(machine_code(kernel, self._capability))
                self._functions[kernel] = module.get_function(ENTRY)  # which keeps the module
            except Exception as error:
                raise KernelError(first_line(error)) from error
        return self._functions[kernel]

    @cached_property
    def blas(self) -> cublas.Handle:
        return cublas.Handle()

    @cached_property
    def _capturing(self) -> Any:
        """The default stream cannot be captured, and this one is not disturbed by its use."""
        return cupy.cuda.Stream(non_blocking=True)

    def capture(self, queue: Callable[[Any], None]) -> Any:
        """A graph of what `queue(stream)` does. Nothing runs until the graph is launched."""
        stream = self._capturing
        stream.begin_capture()
        try:
            queue(stream)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        return stream.end_capture()


@cache
def _driver(number: int) -> Driver:
    return Driver(number)


def current_driver() -> Driver:
    return _driver(cupy.cuda.runtime.getDevice())
