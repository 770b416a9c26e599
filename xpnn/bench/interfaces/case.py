"""What a case is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    """One side of a case, with its data loaded."""

    call: Callable[[], object]
    """What is timed."""
    score: Callable[[], float]
    """What the last call reached, so that a fast wrong answer shows."""
    repeats: int = 1
    """Calls a round."""


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    peer: str
    """The name by which pip knows it."""
    prepare: Callable[[bool, Path | None], Job]
    """From whether this is the peer's side, and the data folder. It must be picklable.

    It raises `FileNotFoundError` or `ModuleNotFoundError` to have the case skipped.
    """
