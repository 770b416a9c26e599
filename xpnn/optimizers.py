"""Optimizers, with PyTorch's formulas and defaults.

An optimizer is only settings. Its state belongs to the network, so one can serve many networks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpnn import muon
from xpnn.checks import (
    between,
    fraction,
    is_built_in,
    named,
    not_negative,
    positive,
    require_setting,
    switch,
    whole_number,
)
from xpnn.schedules import Schedule
from xpnn_kernels.formulas import Formula, updates

Rate: TypeAlias = float | Callable[[int], float]


class Rule(NamedTuple):
    formula: Formula
    state: tuple[str, ...]
    """The arrays that it keeps for each parameter."""
    coefficients: int
    assign: Callable[[Sequence[Any], str], Mapping[Any, Any]] | None = None
    """Where one formula will not do. From the layers and the precision, it gives each parameter
    an object that can `record` its update, and that knows the `work` in it."""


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

    def lazy_coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        """The same, for the used rows of an `Embedding` with `sparse=True`."""
        return self.coefficients(lr, t)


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


def _check_betas(name: str, betas: tuple[float, float]) -> None:
    if len(betas) != 2:
        raise ValueError(f"{name} must be a pair, not {betas!r}")
    for beta in betas:
        fraction(f"each of {name}", beta)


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
        _check_betas("betas", self.betas)
        positive("eps", self.eps)

    @property
    def rule(self) -> Rule:
        return Rule(updates.adam, ("mean", "square"), 5)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        first, second = self.betas
        root = np.sqrt(1 - second**t)
        return lr * root / (1 - first**t), 1 - first, 1 - second, self.eps * root, self._shrink(lr)

    def lazy_coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        """As in PyTorch's `SparseAdam`, `eps` is added before the bias correction."""
        rate, first, second, _, *others = self.coefficients(lr, t)
        return rate, first, second, self.eps, *others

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


def _patterns(name: str, patterns: Sequence[str] | None) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    listed = (patterns,) if isinstance(patterns, str) else patterns
    if not isinstance(listed, list | tuple) or not all(isinstance(one, str) for one in listed):
        raise TypeError(f"{name} must be a list of patterns such as '*.weights', not {patterns!r}")
    return tuple(listed)


@dataclass
class Muon(Optimizer):
    """Moves each weight matrix along its momentum, made nearly orthogonal. AdamW moves the rest.

    The settings up to `adjust_lr_fn` are those of `torch.optim.Muon`. Those that begin with
    `adamw_` are for biases, scales and embeddings, whose rate is `adamw_lr_scale` times `lr`.

    `matrices` and `decayed` say which parameters take Muon, and which take weight decay. Each is a
    list of patterns for paths such as `"2.weights"` or `"0.hidden.1.bias"`, where `*` is any text.
    By default all decay, and Muon takes convolutions' filters and every matrix but an embedding.
    A parameter of your own is read as `(inputs, outputs)`, or as a stack of such matrices.
    """

    lr: Rate = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    _: KW_ONLY
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    adamw_lr_scale: float = 1.0
    adamw_betas: tuple[float, float] = (0.9, 0.999)
    adamw_eps: float = 1e-8
    adamw_weight_decay: float = 0.01
    matrices: Sequence[str] | None = None
    decayed: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("weight_decay", "adamw_lr_scale", "adamw_weight_decay"):
            not_negative(name, getattr(self, name))
        fraction("momentum", self.momentum)
        switch("nesterov", self.nesterov)
        positive("eps", self.eps)
        positive("adamw_eps", self.adamw_eps)
        _check_betas("adamw_betas", self.adamw_betas)
        if len(self.ns_coefficients) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, not {self.ns_coefficients!r}")
        for coefficient in self.ns_coefficients:
            between("each of ns_coefficients", coefficient)
        between("ns_steps", whole_number("ns_steps", self.ns_steps), 1, 99)
        named("adjust_lr_fn", self._assignment().adjustment, muon.GAINS)

    def _assignment(self) -> muon.Assignment:
        chosen = _patterns("matrices", self.matrices), _patterns("decayed", self.decayed)
        return muon.Assignment(*chosen, self.ns_steps, self.adjust_lr_fn or "original")

    @property
    def rule(self) -> Rule:
        assignment = self._assignment()
        # Momentum that Muon built up is of no use to AdamW, so a new choice starts afresh.
        others = "" if assignment.matrices is None else f" but for {list(assignment.matrices)}"
        state = "momentum", f"square{others}"
        return Rule(updates.adam, state, len(muon.Coefficients._fields), assignment)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        adamw = AdamW(1, self.adamw_weight_decay, betas=self.adamw_betas, eps=self.adamw_eps)
        return (  # as `muon.Coefficients` names them
            *adamw.coefficients(lr * self.adamw_lr_scale, t),
            *(lr, 1 - lr * self.weight_decay),
            *(1 - self.momentum, self.momentum if self.nesterov else 1, self.eps),
            *self.ns_coefficients,
        )

    def lazy_coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        return muon.Coefficients(*self.coefficients(lr, t))._replace(adam_eps=self.adamw_eps)


OPTIMIZERS: dict[str, Callable[[], Optimizer]] = {
    "sgd": SGD,
    "rmsprop": RMSprop,
    "adam": Adam,
    "adamw": AdamW,
    "muon": Muon,
}


def resolve_optimizer(optimizer: Optimizer | str) -> Optimizer:
    if isinstance(optimizer, str):
        return named("optimizer", optimizer, OPTIMIZERS)()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a name or one such as xpnn.Adam(), not {optimizer!r}")
    optimizer.__post_init__()  # its fields may have been set since
    return optimizer
