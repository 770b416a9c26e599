"""Running a kernel's Python source in Numba's CUDA simulator, and watching it for races."""

import contextlib
import importlib
import threading
import time
from collections import Counter
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
from scipy.special import erfc

from tests.cuda.model.runtime import Pointer
from xpnn_kernels.cuda import library

# A GPU gives infinity or NaN where Python's `math` raises.
MATH = SimpleNamespace(**{**vars(np), "erfc": erfc})


class _Launch:
    """Stands for `numba.cuda` in one launch, and notes who touches each element."""

    def __init__(self):
        from numba.cuda.simulator.kernel import _get_kernel_context

        self._context, self._scratch = _get_kernel_context, {}
        self._barriers, self._touches = Counter(), {}
        self.shared = SimpleNamespace(array=self._shared_array)

    def __getattr__(self, name):
        return getattr(self._context(), name)

    def _shared_array(self, size, dtype):
        memory = np.full(size, np.nan, dtype).view(np.uint8)
        scratch = _Watched(Pointer(memory, 0, np.dtype(dtype)), self)
        return self._scratch.setdefault(self.blockIdx.x, scratch)

    def syncthreads(self):
        self._barriers[self.blockIdx.x, self.threadIdx.x] += 1
        self._context().syncthreads()

    def touch(self, address, writes):
        """Two threads may share an element only within a block, and with a barrier between."""
        me = threading.current_thread()
        block, thread = me.blockIdx.x, me.threadIdx.x
        now = self._barriers[block, thread]
        readers, writers = self._touches.setdefault(address, ({}, {}))
        for others in (readers, writers) if writes else (writers,):
            for (other_block, other), then in list(others.items()):
                assert other_block == block, "a race between blocks"
                assert other == thread or then < now, "a race between threads"
        (writers if writes else readers)[block, thread] = now

    def check_barriers(self, blocks, threads):
        for block in range(blocks):
            counts = {self._barriers[block, thread] for thread in range(threads)}
            assert len(counts) == 1, "some threads missed a barrier"


class _Watched:
    def __init__(self, pointer, launch):
        self._pointer, self._touch = pointer, launch.touch
        self._size = pointer.elements.itemsize
        self._address = pointer.address

    def __getitem__(self, index):
        self._touch(self._address + index * self._size, False)
        return self._pointer[index]

    def __setitem__(self, index, value):
        self._touch(self._address + index * self._size, True)
        self._pointer[index] = value


def _yielding_is_alive(thread):
    """The simulator polls its threads without a pause, which would keep the GIL from them."""
    time.sleep(0)
    return threading.Thread.is_alive(thread)


_function = cache(library.function_of)


def run(kernel, blocks, threads, arguments):
    from numba.cuda.simulator.kernel import BlockThread, FakeCUDAKernel

    function, launch = _function(kernel), _Launch()
    arguments = [_Watched(one, launch) if isinstance(one, Pointer) else one for one in arguments]

    def thread():
        with np.errstate(all="ignore"):
            function(*arguments)

    modules = [importlib.import_module(f"xpnn_kernels.cuda.{name}") for name in library.MODULES]
    scopes = [*map(vars, modules), function.__globals__]
    scopes += [
        function.__globals__[f"formula_{n}"].__globals__ for n in range(len(kernel.formulas))
    ]
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            for name, value in (("cuda", launch), ("math", MATH)):
                if name in scope:
                    stack.callback(scope.__setitem__, name, scope[name])
                    scope[name] = value
        stack.enter_context(mock.patch.object(BlockThread, "is_alive", _yielding_is_alive))
        FakeCUDAKernel(thread, device=False)[blocks, threads]()
    launch.check_barriers(blocks, threads)
