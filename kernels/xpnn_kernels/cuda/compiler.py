"""From Python, through numba-cuda, to machine code. No other module imports numba-cuda.

Nothing here touches the driver, so what is compiled without a GPU is what is compiled with one.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import numpy as np
from numba import cuda, from_dtype, types
from numba.cuda import dispatcher
from numba.cuda.extending import intrinsic, overload, register_jitable

from xpnn_kernels.cuda.kernel import ENTRY
from xpnn_kernels.numba_settings import default_settings

__all__ = ["assemble", "cuda", "intrinsic", "overload", "routine", "to_ptx", "types"]

Function = TypeVar("Function", bound=Callable[..., Any])
_lock = threading.Lock()


def routine(function: Function) -> Function:
    """Lets kernels call a function. It is always inlined, so constant arguments fold away."""
    return register_jitable(forceinline=True)(function)


@contextlib.contextmanager
def _workarounds(capability: tuple[int, int]) -> Iterator[None]:
    # numba-cuda asks the driver which card a called function is for, even when it has been told.
    card = SimpleNamespace(compute_capability=capability)
    with _lock, default_settings(), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(dispatcher, "get_current_device", return_value=card))
        if not hasattr(np, "row_stack"):  # which it looks up, though NumPy 2.5 has dropped it
            stack.enter_context(mock.patch.object(np, "row_stack", np.vstack, create=True))
        yield


def to_ptx(
    function: Callable[..., None],
    parameters: Sequence[np.dtype | None],
    threads: int,
    capability: tuple[int, int],
) -> str:
    """A parameter is a pointer to that dtype, or an int64 for None. The kernel is named `ENTRY`."""
    kinds = [types.int64 if one is None else types.CPointer(from_dtype(one)) for one in parameters]
    with _workarounds(capability):
        # The assembler may use all the registers that one block can have. Left to make room for
        # several blocks, it spills a product's sums to memory.
        ptx, _ = cuda.compile_ptx(
            function, types.void(*kinds), cc=capability, launch_bounds=(threads, 1)
        )
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, ENTRY)


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """A cubin. Unlike PTX, it loads on a driver that is a little older than the compiler."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        text = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), ENTRY)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
