"""One card's loaded kernels, cuBLAS handle and graph capture."""

import contextlib
import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import cupy

from xpnn.backend.cuda import cublas
from xpnn.backend.cuda.cards import first_line, is_full
from xpnn_kernels.cuda.kernel import ENTRY, Kernel
from xpnn_kernels.cuda.library import discard, machine_code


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
        self.fault: Exception | None = None
        """Why its kernels are not to be used."""
        self.reported: set[str] = set()

    def function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            try:
                self._functions[kernel] = self._load(kernel, tries=2)
            except Exception as error:
                if is_full(error):
                    raise
                raise KernelError(first_line(error)) from error
        return self._functions[kernel]

    def _load(self, kernel: Kernel, tries: int) -> Any:
        """Code that is refused leaves the cache. It may date from an install since repaired."""
        module, code = cupy.cuda.Module(), machine_code(kernel, self._capability)
        try:
            module.load(code)
            return module.get_function(ENTRY)  # which keeps the module
        except Exception as error:
            if is_full(error):
                raise
            discard(kernel, self._capability)
            if tries == 1:
                raise
        return self._load(kernel, tries - 1)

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
