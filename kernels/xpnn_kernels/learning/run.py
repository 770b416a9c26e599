"""Running a rule where its weights are."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import address_of, c_function

_NUMBER = np.dtype(np.float64)


def bind(rule: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    """The call `rule(*arguments)`, to make once or often.

    For NumPy weights it is compiled and frees the GIL, and checks no index: the shapes must agree.
    """
    if type(arguments[0]) is not np.ndarray:
        return partial(rule, *arguments)
    kinds: list[tuple[np.dtype, int]] = []
    words: list[float] = []
    layout = "="
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous:
                raise ValueError(f"{rule.__name__} needs arrays in C order")
            kinds.append((argument.dtype, argument.ndim))
            words += [address_of(argument), *argument.shape]
            layout += "q" * (1 + argument.ndim)
        else:
            kinds.append((_NUMBER, 0))
            words.append(argument)
            layout += "d"
    record = ctypes.create_string_buffer(struct.pack(layout, *words))
    compiled = c_function(kernel("learning", "rule", rule.__name__, tuple(kinds)))
    return partial(_call, compiled, record, arguments)


def _call(compiled: Callable[[int, int], None], record: Any, kept_alive: object) -> None:
    compiled(ctypes.addressof(record), 0)


def run_rule(rule: Callable[..., None], *arguments: Any) -> None:
    bind(rule, *arguments)()
