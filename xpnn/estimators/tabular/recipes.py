"""The settings behind each `effort`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """How one member is built and trained."""

    widths: tuple[int, ...] = (64, 64, 64)
    curves: int = 4
    waves: int = 8
    wave_size: float = 1.0
    ramps: int = 64
    wave_init: float = 0.1
    step_size: float = 0.5
    spike: float = 1.5
    vector: int = 8
    scales: tuple[float, float, float] = (3, 3, 6)
    init: float = 1.0
    dropout: float = 0.0
    lr: float = 0.06
    adam: float = 0.167
    decay: float = 0.06
    adam_decay: float = 0.2
    momentum: float = 0.95
    ns: int = 3
    coefficients: tuple = (3.9, -6.3, 2.9)
    steps: float = 700
    power: float = 0.35
    passes: float = 32
    memory: float = 0.7
    patience: int = 6
    tempers: tuple = (1, 0.8, 0.64, 0.5, 0.4)
    act: str = "swish"
    gain: float = 1.0
    plain_gain: float = 1.0
    last_dropout: float = 0.0
    tol: float = 0.0
    checks: int = 24

    def course(self, rows: int) -> tuple[int, int]:
        """The count of batches in an epoch, and of epochs."""
        steps = self.steps * (rows / 10_000) ** self.power
        batch = min(max(rows * self.passes / steps, 64), 1024)
        batches = math.ceil(rows / batch)
        return batches, max(round(steps / batches), 2)


@dataclass(frozen=True)
class Effort:
    recipes: tuple[Recipe, ...]
    """One for each member."""
    folds: int
    knots: int
    spread: Recipe
    """For the network that predicts the size of a regression's errors."""


_SPREAD = Recipe(widths=(32, 32), curves=1, vector=2, steps=200, passes=8, lr=0.02)
EFFORTS = {
    "fast": Effort((Recipe(widths=(64, 64), steps=400, passes=20),) * 2, 6, 64, _SPREAD),
    "default": Effort((Recipe(),) * 6, 6, 64, _SPREAD),
    "best": Effort((Recipe(steps=1400, passes=64),) * 16, 8, 64, _SPREAD),
}
