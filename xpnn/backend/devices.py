"""Which device a name stands for, and working on it."""

import contextlib
import re
from contextlib import AbstractContextManager
from types import ModuleType

import numpy as np

from xpnn.backend.arrays import card_number
from xpnn.backend.cuda import cards
from xpnn.errors import DeviceError
from xpnn_kernels.cpu.target import host

_NOTHING_TO_DO = contextlib.nullcontext()


def available_devices() -> list[str]:
    """The devices that a network can use here."""
    usable = [number for number in range(cards.count()) if cards.fault(number) is None]
    return ["cpu", *(f"cuda:{number}" if number else "cuda" for number in usable)]


def is_usable(device: str) -> bool:
    return device == "cpu" or cards.fault(card_number(device)) is None


def resolve_device(name: str) -> str:
    if name == "auto":
        return "cuda" if is_usable("cuda") else "cpu"
    if not isinstance(name, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"unknown device {name!r}; choose from 'auto', 'cpu', 'cuda', 'cuda:N'")
    if not is_usable(name):
        raise DeviceError(f"cannot use {name!r}: {cards.fault(card_number(name))}")
    return name


def starting_device(name: str) -> str:
    """An "auto" network is on the CPU until it has work for a GPU, so no card is opened yet."""
    return "cpu" if name == "auto" else resolve_device(name)


def may_have_gpu() -> bool:
    """Quick, and opens no card."""
    return cards.has_driver()


def cpu_rounds(precision: str, dtype: np.dtype) -> bool:
    """Whether this processor has faster products at that precision."""
    return precision == "bfloat16" and dtype == np.float32 and host().has_bfloat16


def array_module(device: str) -> ModuleType:
    if device == "cpu":
        return np
    import cupy

    return cupy


def working_on(device: str) -> AbstractContextManager[None]:
    """Inside, CuPy works on this card. On the way out its work is done, or `DeviceError` raised."""
    return _NOTHING_TO_DO if device == "cpu" else cards.working_on(card_number(device))
