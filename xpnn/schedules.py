"""Learning-rate schedules: functions from the count of steps already taken to a rate."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from xpnn.checks import fraction, not_negative, positive, whole_number


class Schedule(ABC):
    """Unlike a plain function, which also works, it is given many steps at once in an array."""

    @abstractmethod
    def __call__(self, step: Any) -> Any: ...

    def is_spent(self, step: int) -> bool:
        """Whether the rate is zero from this step on."""
        return False


def _recipe(function: FunctionType) -> list[object]:
    code = function.__code__
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    values = [*captured, *(function.__defaults__ or ())]
    plain = [value if isinstance(value, int | float) else id(value) for value in values]
    return [code.co_code, code.co_consts, code.co_names, plain]


def is_same_schedule(first: object, second: object) -> bool:
    """A lambda that is written out again, or made again in a loop, is still the same one."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        return first is second or _recipe(first) == _recipe(second)
    return first == second


def _cosine(start: float, end: float, progress: Any) -> Any:
    return end + (start - end) * (1 + np.cos(np.pi * np.clip(progress, 0, 1))) / 2


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Multiply the rate by `factor` after each `every` steps."""

    lr: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        positive("lr", self.lr)
        whole_number("every", self.every)
        positive("factor", self.factor)

    def __call__(self, step: Any) -> Any:
        return self.lr * float(self.factor) ** (step // self.every)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Climb in a line to `lr` over `warmup` steps, then fall to `final_lr` at `steps`, and stay."""

    lr: float
    steps: int
    warmup: int = 0
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        positive("lr", self.lr)
        not_negative("final_lr", self.final_lr)
        whole_number("steps", self.steps, least=whole_number("warmup", self.warmup, least=0) + 1)

    def is_spent(self, step: int) -> bool:
        return step >= self.steps and self.final_lr == 0

    def __call__(self, step: Any) -> Any:
        falling = _cosine(self.lr, self.final_lr, (step - self.warmup) / (self.steps - self.warmup))
        return np.where(step < self.warmup, self.lr * (step + 1) / max(self.warmup, 1), falling)[()]


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rise from lr / 25 to `lr` over the fraction `rise` of `steps`, then fall to lr / 250,000.

    These are the rates of PyTorch's OneCycleLR. Momentum is left alone.
    """

    lr: float
    steps: int
    rise: float = 0.3

    def __post_init__(self) -> None:
        positive("lr", self.lr)
        whole_number("steps", self.steps, least=2)
        fraction("rise", self.rise)

    def __call__(self, step: Any) -> Any:
        peak, start = max(self.rise * self.steps - 1, 0), self.lr / 25
        rising = _cosine(start, self.lr, step / (peak or 1))
        falling = _cosine(self.lr, start / 1e4, (step - peak) / (self.steps - 1 - peak))
        return np.where(step < peak, rising, falling)[()]
