"""The settings behind each `effort`."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Recipe:
    """How one member is built."""

    widths: tuple[int, ...]
    activation: str
    rate: float = 1.0
    """Multiplies the learning rate of the hidden layers."""
    curves: int = 4
    """How many functions of each number it learns."""
    waves: int = 8
    wave_size: float = 0.1
    """Of each wave in a curve, before training."""
    step_size: float = 0.5
    """How readily a curve learns a step, beside a wave."""
    gain: float = 1.0
    """What every input is multiplied by, before training."""
    decay: float = 1.0
    """Multiplies the weight decay of the curves and the gains."""
    has_cuts: bool = True
    vector: int = 8
    """The width of a category's embedding."""


# No one of these suits every table, so held-out rows decide how much each counts.
SMOOTH = Recipe((64, 64, 64), "swish", has_cuts=False)
DETAILED = Recipe((96, 64), "relu", rate=1.6, waves=16, wave_size=0.3)
SPARSE = Recipe((64, 64, 64), "swish", curves=2, waves=4, step_size=2, gain=0.3, decay=2.5)

QUICK = Recipe((64, 64), "swish", rate=1.3, curves=3, step_size=1, gain=0.6, decay=1.5)

_USUAL_ROWS = 10_000
_SMALLEST_BATCH, _LARGEST_BATCH = 64, 1024
_FEWEST_EPOCHS = 4


class Plan(NamedTuple):
    """How long and how large the members are, for a table of ten thousand rows."""

    steps: int
    epochs: int
    breadth: float = 1.0
    """Multiplies a recipe's widths."""

    def batching(self, rows: int) -> tuple[int, int]:
        """The count of batches in an epoch, and of epochs."""
        steps = self.steps * (rows / _USUAL_ROWS) ** 0.28
        batch = min(max(rows * self.epochs / steps, _SMALLEST_BATCH), _LARGEST_BATCH)
        batches = math.ceil(rows / batch)
        return batches, max(round(steps / batches), _FEWEST_EPOCHS)

    def widths(self, recipe: Recipe, rows: int, outputs: int) -> list[int]:
        """Many rows, or many classes, can fill a wider network. Each is whole vectors wide."""
        growth = min(max((rows / _USUAL_ROWS / 3) ** 0.2, (outputs / 6) ** 0.3, 1), 1.5)
        return [16 * round(width * self.breadth * growth / 16) for width in recipe.widths]


class Effort(NamedTuple):
    recipes: tuple[Recipe, ...]
    rounds: int
    """In each, every recipe trains a member, and they hold out the same fold."""
    plan: Plan


EFFORTS = {
    "fast": Effort((QUICK,), 2, Plan(500, 20)),
    "default": Effort((SMOOTH, DETAILED, SPARSE), 3, Plan(650, 24)),
    "best": Effort((SMOOTH, DETAILED, SPARSE), 10, Plan(1000, 44, breadth=1.5)),
}

SPREAD = Recipe((32, 32), "swish", rate=0.5, curves=1, waves=4, step_size=0.2, gain=0.5, vector=2)
"""For the members that predict the size of a regression's errors."""
SPREAD_PLAN = Plan(250, 12)


def fold_count(rows: int) -> int:
    """A member holds out one: a fifth of a small table, and a twentieth of a large one."""
    return min(max(round(5 * (rows / 1000) ** 0.3), 5), 20)
