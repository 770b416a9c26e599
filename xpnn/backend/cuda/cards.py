"""Which cards can be used, and why the others cannot."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

from xpnn.errors import DeviceError

INSTALL = "pip install 'xpnn[cuda13]' (or 'xpnn[cuda12]' where nvidia-smi shows CUDA 12)"
FALLBACK = "xpnn's GPU kernels cannot be used"
"""How every warning of a fall back to plain CuPy begins, for filters that make it an error."""
_OLDEST_CUPY = 14
_OUT_OF_MEMORY = 2  # the status of both the runtime and the driver

_working: set[int] = set()


class NoRoom(MemoryError):
    """A library found the card full."""


def is_full(error: BaseException) -> bool:
    """Whether it says that the card has no memory left, which may pass."""
    import cupy

    cuda = cupy.cuda
    if isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError):
        return error.status == _OUT_OF_MEMORY
    return isinstance(error, cuda.memory.OutOfMemoryError | NoRoom)


@cache
def has_driver() -> bool:
    """Far quicker than importing CuPy to ask."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def first_line(error: BaseException) -> str:
    lines = (line.strip() for line in str(error).splitlines() if line.strip("= "))
    return f"{type(error).__name__}: {next(lines, '')}"


def _count_cards() -> tuple[int, str]:
    """How many cards there are, and if none, why."""
    if sys.modules.get("cupy") is None and find_spec("cupy") is None:
        return 0, f"CuPy is not installed; {INSTALL}"
    if not has_driver():
        return 0, "there is no NVIDIA driver; install one, or use device='cpu'"
    try:
        import cupy
    except Exception as error:
        return 0, f"CuPy does not load ({first_line(error)}); {INSTALL}"
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        return 0, f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}; {INSTALL}"
    try:
        return cupy.cuda.runtime.getDeviceCount(), "no card is visible; check CUDA_VISIBLE_DEVICES"
    except RuntimeError as error:
        return 0, f"CUDA does not start ({first_line(error)}); check nvidia-smi, or use 'cpu'"


def count() -> int:
    return _count_cards()[0]


def fault(number: int) -> str | None:
    """What stands in the way of using this card, with the cure, or None.

    Only success is remembered, since a card that is full or busy now may be free later.
    """
    if number in _working:
        return None
    cards, reason = _count_cards()
    if not cards:
        return reason
    if number >= cards:
        return f"the cards here are numbered 0 to {cards - 1}; choose one of those"
    import cupy

    try:
        with cupy.cuda.Device(number):
            float(cupy.ones(2).sum())  # needs a context, memory and CuPy's own compiler
    except Exception as error:
        if is_full(error):
            return f"it is full ({first_line(error)}); nvidia-smi shows what holds its memory"
        return f"CuPy cannot compute on it ({first_line(error)}); check nvidia-smi, or {INSTALL}"
    _working.add(number)
    return None


def identity(number: int) -> str:
    """Tells a card from any other, whatever numbers two processes know them by. It opens none."""
    import socket

    import cupy

    return f"{socket.gethostname()} {cupy.cuda.runtime.deviceGetPCIBusId(number)}"


def make_default(number: int) -> None:
    """Else each visit to this card ends by going back to card 0, which opens that one too."""
    import cupy

    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # which `fault` then names
        cupy.cuda.runtime.setDevice(number)


@contextlib.contextmanager
def working_on(number: int) -> Iterator[None]:
    import cupy

    try:
        with cupy.cuda.Device(number):
            yield
            cupy.cuda.get_current_stream().synchronize()
    except (
        MemoryError,
        cupy.cuda.runtime.CUDARuntimeError,
        cupy.cuda.driver.CUDADriverError,
    ) as error:
        if is_full(error):
            cure = "Use a smaller batch_size or network, or net.to('cpu')."
            raise DeviceError(f"cuda:{number} is full. {error} {cure}") from None
        if isinstance(error, MemoryError):  # the host's
            raise
        raise DeviceError(f"cuda:{number} failed: {first_line(error)}") from error


def forget() -> None:
    _working.clear()


if hasattr(os, "register_at_fork"):  # a child cannot use the CUDA context of its parent
    os.register_at_fork(after_in_child=forget)
