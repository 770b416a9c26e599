"""Which device a name stands for."""

import re

from xpnn.errors import DeviceError


def available_devices() -> list[str]:
    """The devices that a network can use here."""
    return ["cpu"]


def resolve_device(name: str) -> str:
    if name in ("cpu", "auto"):
        return "cpu"
    if isinstance(name, str) and re.fullmatch(r"cuda(:\d+)?", name):
        raise DeviceError("this version of xpnn has no CUDA backend; use device='cpu'")
    raise ValueError(f"unknown device {name!r}; choose from 'auto', 'cpu', 'cuda', 'cuda:N'")
