"""Which cards can be used, and why the others cannot."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

from xpnn.errors import DeviceError

_INSTALL = "pip install 'xpnn[cuda13]' (or 'xpnn[cuda12]' where nvidia-smi shows CUDA 12)"
_OLDEST_CUPY = 14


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


@cache
def _survey() -> tuple[int, str]:
    """How many cards there are, and if none, why."""
    if sys.modules.get("cupy") is None and find_spec("cupy") is None:
        return 0, f"CuPy is not installed; {_INSTALL}"
    if not has_driver():
        return 0, "there is no NVIDIA driver; install one, or use device='cpu'"
    try:
        import cupy
    except Exception as error:
        return 0, f"CuPy does not load ({first_line(error)}); {_INSTALL}"
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        return 0, f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}; {_INSTALL}"
    try:
        return cupy.cuda.runtime.getDeviceCount(), "no card is visible; check CUDA_VISIBLE_DEVICES"
    except RuntimeError as error:
        return 0, f"CUDA does not start ({first_line(error)}); check nvidia-smi, or use 'cpu'"


def count() -> int:
    return _survey()[0]


@cache
def fault(number: int) -> str | None:
    """What stands in the way of using this card, with the cure, or None."""
    cards, reason = _survey()
    if not cards:
        return reason
    if number >= cards:
        return f"the cards here are numbered 0 to {cards - 1}; choose one of those"
    import cupy

    try:
        with cupy.cuda.Device(number):
            float(cupy.ones(2).sum())  # needs a context, memory and CuPy's own compiler
    except Exception as error:
        return f"CuPy cannot compute on it ({first_line(error)}); check nvidia-smi, or {_INSTALL}"
    return None


@contextlib.contextmanager
def working_on(number: int) -> Iterator[None]:
    import cupy

    try:
        with cupy.cuda.Device(number):
            yield
            cupy.cuda.get_current_stream().synchronize()
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise DeviceError(
            f"cuda:{number} is full. {error} Use a smaller batch_size or network, or net.to('cpu')."
        ) from None
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise DeviceError(f"cuda:{number} failed: {first_line(error)}") from error


def forget() -> None:
    _survey.cache_clear()
    fault.cache_clear()


if hasattr(os, "register_at_fork"):  # a child cannot use the CUDA context of its parent
    os.register_at_fork(after_in_child=forget)
