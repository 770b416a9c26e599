"""What a case is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Job(NamedTuple):
    """One side of a case, with its data loaded."""

    call: Callable[[], object]
    """What is timed."""
    score: Callable[[], float]
    """What the last call reached, so that a fast wrong answer shows."""
    repeats: int = 1
    """Calls a round."""


@dataclass(frozen=True)
class Rival:
    """A peer, or a form of one, that gets a process of its own."""

    name: str
    package: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the case's `prepare`."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    peer: str | tuple[Rival, ...]
    """The name by which pip knows it, or several rivals, of which the fastest counts."""
    prepare: Callable[..., Job]
    """From whether this is a peer's side, and the data folder. It must be picklable.

    It raises `FileNotFoundError` or `ModuleNotFoundError` to have the case skipped.
    """

    @property
    def rivals(self) -> tuple[Rival, ...]:
        return (Rival(self.peer, self.peer),) if isinstance(self.peer, str) else self.peer
