"""Memory, streams, graph capture and kernel launches."""

import importlib
import pickle
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np

from xpnn_kernels.cuda.kernel import ENTRY


class Pointer:
    """An address as a kernel sees it. It cannot reach outside its own allocation."""

    def __init__(self, memory, offset, dtype):
        assert offset % dtype.itemsize == 0, "misaligned address"
        self.elements = memory[: memory.size - memory.size % dtype.itemsize].view(dtype)
        self.start, self.address = offset // dtype.itemsize, memory.ctypes.data + offset

    def _index(self, index):
        assert isinstance(index, int | np.int64), f"an index of {type(index)}"
        assert 0 <= self.start + index < len(self.elements), "out of bounds"
        return self.start + index

    def __getitem__(self, index):
        return self.elements[self._index(index)]

    def __setitem__(self, index, value):
        assert value.dtype == self.elements.dtype
        self.elements[self._index(index)] = value


class DriverError(RuntimeError):
    """The real one cannot be made without a driver."""

    def __init__(self, status):
        super().__init__(f"CUDA_ERROR_{status}")
        self.status = status


class Card:
    """Counts what the real one would be asked to do."""

    def __init__(self, run_kernel):
        self.cupy = importlib.import_module("cupy")
        self.special = importlib.import_module("cupyx.scipy.special")
        self.run_kernel = run_kernel
        self.capacity, self.used_bytes = 1 << 32, 0
        self.waits = self.launches = self.products = self.replays = self.copied_bytes = 0
        self.count, self.current, self.contexts = 1, 0, set()
        """How many cards it stands for, the one in use, and those that have been opened."""
        self._allocations = {}
        self.streams = {}
        self.default_stream = Stream(self)

    def track(self, values):
        while getattr(values, "base", None) is not None:
            values = values.base
        if not isinstance(values, np.ndarray) or (start := values.ctypes.data) in self._allocations:
            return
        size = values.nbytes
        if self.used_bytes + size > self.capacity:
            raise self.cupy.cuda.memory.OutOfMemoryError(size, self.used_bytes)

        def free(_):
            del self._allocations[start]
            self.used_bytes -= size

        self._allocations[start] = weakref.ref(values, free)
        self.used_bytes += size

    def pointer(self, address, dtype):
        """A graph keeps no array alive, so an address is looked up only when it is used."""
        start = max((s for s in list(self._allocations) if s <= address), default=None)
        assert start is not None, "not an address on the card"
        values = self._allocations[start]()
        assert address < start + values.nbytes, "not an address on the card"
        return Pointer(values.ravel(order="K").view(np.uint8), address - start, dtype)


class Stream:
    def __init__(self, card, non_blocking=False):
        self._card, self._captured, self._non_blocking = card, None, non_blocking
        self.ptr = len(card.streams) << 12
        card.streams[self.ptr] = self

    @property
    def is_capturing(self):
        return self._captured is not None

    def queue(self, work):
        work() if self._captured is None else self._captured.append(work)

    def begin_capture(self):
        assert self.ptr, "cannot capture on the default stream"
        assert self._non_blocking, "any use of the default stream would spoil the capture"
        assert not self.is_capturing
        self._captured = []

    def end_capture(self):
        nodes, self._captured = self._captured, None

        def launch(stream):
            self._card.replays += 1
            for node in nodes:
                stream.queue(node)

        return SimpleNamespace(launch=launch)

    def synchronize(self):
        assert not self.is_capturing
        self._card.waits += self is self._card.default_stream

    def record(self):
        return SimpleNamespace(synchronize=lambda: None)

    def wait_event(self, event):
        assert hasattr(event, "synchronize")


class Module:
    def __init__(self, card):
        self._card = card

    def load(self, image):
        assert type(image) is bytes
        if image == b"refused":
            raise DriverError(222)  # CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        self._kernel = pickle.loads(image)

    def get_function(self, name):
        assert name == ENTRY
        return self._launch

    def _launch(self, grid, block, args, stream):
        kernel = self._kernel
        assert type(grid) is type(block) is tuple
        assert 1 <= grid[0] < 2**31
        assert 1 <= block[0] == kernel.threads <= 1024
        assert len(args) == len(kernel.parameters) <= 4096 // 8
        assert all(type(value) is np.int64 for value in args)
        stream.queue(partial(self._run, grid[0], block[0], [int(value) for value in args]))

    def _run(self, blocks, threads, values):
        card, kernel = self._card, self._kernel
        card.launches += 1
        pairs = zip(values, kernel.parameters, strict=True)
        arguments = [value if kind is None else card.pointer(value, kind) for value, kind in pairs]
        card.run_kernel(kernel, blocks, threads, arguments)


def namespace(card):
    """A stand-in for `cupy.cuda`."""
    real = card.cupy.cuda

    def set_device(number):
        """Since CUDA 12 this opens a context."""
        card.current = number
        card.contexts.add(number)

    class Device:
        compute_capability = "90"

        def __init__(self, number):
            assert 0 <= number < card.count
            self._number = number

        def __enter__(self):
            self._before = card.current
            set_device(self._number)

        def __exit__(self, *error):
            set_device(self._before)

    return SimpleNamespace(
        Device=Device,
        Module=partial(Module, card),
        Stream=partial(Stream, card),
        get_current_stream=lambda: card.default_stream,
        memory=real.memory,
        driver=SimpleNamespace(CUDADriverError=DriverError),
        runtime=SimpleNamespace(
            CUDARuntimeError=real.runtime.CUDARuntimeError,
            deviceGetPCIBusId=lambda number: f"0000:{number:02}:00.0",
            setDevice=set_device,
            getDevice=lambda: card.current,
            getDeviceCount=lambda: card.count,
            memGetInfo=lambda: (card.capacity - card.used_bytes, card.capacity),
        ),
    )
