"""Running a kernel's Python source, and watching it for races and stray or misaligned loads."""

import contextlib
import importlib
from functools import cache
from types import SimpleNamespace

import numpy as np
from scipy.special import erfc

from tests.cuda.model.blocks import barrier, run_block
from tests.cuda.model.runtime import Pointer
from xpnn_kernels.cuda import library

# A GPU gives infinity or NaN where Python's `math` raises.
MATH = SimpleNamespace(**{**vars(np), "erfc": erfc})


class _Launch:
    """Stands for `numba.cuda` in one launch, and notes who touches each element."""

    syncthreads = staticmethod(barrier)

    def __init__(self):
        self.blockIdx, self.threadIdx = SimpleNamespace(x=0), SimpleNamespace(x=0)
        self.shared = SimpleNamespace(array=self._shared_array)
        self.local = SimpleNamespace(array=lambda size, dtype: np.full(size, np.nan, dtype))
        self.barriers, self._scratch, self._touches = 0, {}, {}

    def on_turn(self, thread, barriers):
        self.threadIdx.x, self.barriers = thread, barriers

    def _shared_array(self, size, dtype):
        if self.blockIdx.x not in self._scratch:
            memory = np.full(size, np.nan, dtype).view(np.uint8)
            self._scratch[self.blockIdx.x] = _Watched(Pointer(memory, 0, np.dtype(dtype)), self)
        return self._scratch[self.blockIdx.x]

    def touch(self, address, writes):
        """Two threads may share an element only within a block, and with a barrier between."""
        block, thread, now = self.blockIdx.x, self.threadIdx.x, self.barriers
        readers, writers = self._touches.setdefault(address, ({}, {}))
        for others in (readers, writers) if writes else (writers,):
            for (other_block, other), then in others.items():
                assert other_block == block, "a race between blocks"
                assert other == thread or then < now, "a race between threads"
        (writers if writes else readers)[block, thread] = now


class _Watched:
    def __init__(self, pointer, launch, offset=0):
        self._pointer, self._launch, self._offset = pointer, launch, offset
        self._size = pointer.elements.itemsize

    def _address(self, index):
        return self._pointer.address + (self._offset + int(index)) * self._size

    def __add__(self, count):
        return _Watched(self._pointer, self._launch, self._offset + count)

    def __getitem__(self, index):
        if isinstance(index, slice):  # one wide load
            places = range(index.start, index.stop)
            assert self._address(index.start) % (len(places) * self._size) == 0, "misaligned"
            return [self[place] for place in places]
        self._launch.touch(self._address(index), False)
        return self._pointer[self._offset + index]

    def __setitem__(self, index, value):
        self._launch.touch(self._address(index), True)
        self._pointer[self._offset + index] = value


_function = cache(library.function_of)


def run(kernel, blocks, threads, arguments):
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
        for launch.blockIdx.x in range(blocks):
            run_block(thread, range(threads), launch.on_turn)
