"""Optimizers, with PyTorch's formulas and defaults.

An optimizer is only settings. Its state belongs to the network, so one can serve many networks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpnn.checks import fraction, is_built_in, named, not_negative, positive, require_setting
from xpnn.schedules import Schedule
from xpnn_kernels.formulas import Formula, updates

Rate: TypeAlias = float | Callable[[int], float]


class Rule(NamedTuple):
    formula: Formula
    state: tuple[str, ...]
    """The arrays that it keeps for each parameter."""
    coefficients: int


@dataclass
class Optimizer(ABC):
    """`lr` is a rate, or a schedule. `clip_norm` limits the norm of all gradients together.

    After that, `l2` times each weight matrix is added to its gradient. Biases are left alone.
    """

    lr: Rate
    _: KW_ONLY
    clip_norm: float | None = None
    l2: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            positive("lr", self.lr)
        not_negative("l2", self.l2)
        if self.clip_norm is not None:
            positive("clip_norm", self.clip_norm)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ and is_built_in(self):
            require_setting(self, name, [field.name for field in fields(self)])
        super().__setattr__(name, value)

    def penalty(self, rows: int) -> float:
        """The `l2` to use for a batch of this many rows."""
        return self.l2

    def rates(self, first: int, count: int) -> Any:
        """The learning rate for `count` steps: one number, or one for each."""
        if not callable(self.lr):
            return not_negative("lr", self.lr)
        if isinstance(self.lr, Schedule):
            rates = self.lr(np.arange(first, first + count))
        else:
            rates = np.array([float(self.lr(step)) for step in range(first, first + count)])
        for index in np.flatnonzero(~(np.isfinite(rates) & (rates >= 0))):
            not_negative(f"the schedule's lr at step {first + index}", float(rates[index]))
        return rates

    @property
    @abstractmethod
    def rule(self) -> Rule:
        """The formula of its update."""

    @abstractmethod
    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        """The rule's last arguments, for the steps numbered `t` from 1."""


@dataclass
class SGD(Optimizer):
    """Gradient descent: each weight moves by `-lr` times its gradient.

    With `momentum`, it moves by a running sum of gradients, which keeps that share at each step.
    """

    lr: Rate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not fraction("momentum", self.momentum) and self.nesterov:
            raise ValueError("nesterov needs a momentum above 0")

    @property
    def rule(self) -> Rule:
        if not self.momentum:
            return Rule(updates.sgd, (), 1)
        return Rule(updates.nesterov if self.nesterov else updates.momentum, ("velocity",), 2)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        return (lr, self.momentum) if self.momentum else (lr,)


@dataclass
class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, which decays by `alpha`."""

    lr: Rate = 0.01
    alpha: float = 0.99
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction("alpha", self.alpha)
        positive("eps", self.eps)

    @property
    def rule(self) -> Rule:
        return Rule(updates.rmsprop, ("square",), 3)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        return lr, 1 - self.alpha, self.eps


@dataclass
class Adam(Optimizer):
    """The default. Each weight moves by its mean gradient over the root of its mean square.

    `betas` are the shares of those two running means that are kept at each step.
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2:
            raise ValueError(f"betas must be a pair, not {self.betas!r}")
        for beta in self.betas:
            fraction("each of betas", beta)
        positive("eps", self.eps)

    @property
    def rule(self) -> Rule:
        return Rule(updates.adam, ("mean", "square"), 5)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        first, second = self.betas
        root = np.sqrt(1 - second**t)
        return lr * root / (1 - first**t), 1 - first, 1 - second, self.eps * root, self._shrink(lr)

    def _shrink(self, lr: Any) -> Any:
        return 1.0


@dataclass
class AdamW(Adam):
    """Adam, which also shrinks each parameter by `lr * weight_decay` of itself at each step."""

    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        not_negative("weight_decay", self.weight_decay)

    def _shrink(self, lr: Any) -> Any:
        return 1 - lr * self.weight_decay


OPTIMIZERS: dict[str, Callable[[], Optimizer]] = {
    "sgd": SGD,
    "rmsprop": RMSprop,
    "adam": Adam,
    "adamw": AdamW,
}


def resolve_optimizer(optimizer: Optimizer | str) -> Optimizer:
    if isinstance(optimizer, str):
        return named("optimizer", optimizer, OPTIMIZERS)()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a name or one such as xpnn.Adam(), not {optimizer!r}")
    optimizer.__post_init__()  # its fields may have been set since
    return optimizer
