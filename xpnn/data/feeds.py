"""Data as a pass over pieces, each a run of batches."""

from __future__ import annotations  # or they would import numpy.random

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from xpnn.data.samples import Samples, checked_samples

Check: TypeAlias = Callable[[Samples], Samples]
"""Raises for bad data, and gives the rest back with what it has learnt of it."""
Match: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
"""Puts the columns of x and y in order."""
Part = TypeVar("Part")


class Piece(NamedTuple):
    """Rows to take, in this order and in batches of this size."""

    samples: Samples
    order: np.ndarray
    batch_size: int


class Feed(ABC):
    @property
    def origin(self) -> Feed:
        """The feed that reads the user's data."""
        return self

    @abstractmethod
    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        """One pass over the data, shuffled if `random` is given."""

    @abstractmethod
    def batches(self, batch_size: int) -> int | None:
        """How many a pass has, if that is known."""

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        """The rows to train on, and the fraction held out."""
        raise ValueError("a stream cannot be split by a fraction; pass another as validation")

    def require_rereading(self, purpose: str) -> None:
        """Raise if there can be only one pass."""
        return None

    @property
    def can_reread(self) -> bool:
        try:
            self.require_rereading("")
        except ValueError:
            return False
        return True

    def own_pieces(self) -> Iterator[Piece]:
        """The rows that this process scores, in order. Other ranks may take the rest."""
        return self.pieces(1, None)

    def gathered(self, own: Part) -> list[Part]:
        """What each process found on its `own_pieces`."""
        return [own]


def split_rows(rows: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    held = max(1, round(fraction * len(rows)))
    if held >= len(rows):
        raise ValueError(f"validation={fraction} of {len(rows)} rows leaves no rows to train on")
    return np.sort(rows[held:]), np.sort(rows[:held])


@dataclass(frozen=True)
class ArrayFeed(Feed):
    samples: Samples

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        yield Piece(self.samples, self.samples.order(random), batch_size)

    def batches(self, batch_size: int) -> int:
        return math.ceil(len(self.samples) / batch_size)

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        kept, held = split_rows(self.samples.order(random), fraction)
        return ArrayFeed(self.samples.subset(kept)), ArrayFeed(self.samples.subset(held))


@dataclass(frozen=True)
class Relay(Feed):
    """Passes on another feed's rows."""

    feed: Feed

    @property
    def origin(self) -> Feed:
        return self.feed.origin

    def batches(self, batch_size: int) -> int | None:
        return self.feed.batches(batch_size)

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        kept, held = self.feed.split(fraction, random)
        return replace(self, feed=kept), replace(self, feed=held)

    def require_rereading(self, purpose: str) -> None:
        self.feed.require_rereading(purpose)


@dataclass(frozen=True)
class Reader:
    """Checks rows as they are read."""

    dtype: np.dtype
    check: Check
    needs_y: bool
    match: Match
    may_lack_y: bool = False
    """A traced loss can do without."""
    defers_x: bool = False
    """Whether the compiled call will see that an array x is finite, which spares a pass over it."""

    def fields(self, item: Any) -> tuple[Any, Any]:
        is_tuple = isinstance(item, tuple | list)
        if not self.needs_y:
            return self.match(item[0] if is_tuple else item, None)
        if self.may_lack_y and (not is_tuple or len(item) == 1 or item[-1] is None):
            return self.match(item[0] if is_tuple else item, {})
        if not is_tuple or len(item) != 2:
            raise ValueError("with no y, each item of x must be a pair (x, y)")
        return self.match(item[0], item[1])

    def samples(self, x: Any, y: Any, where: str) -> Samples:
        try:
            return self.check(checked_samples(x, y, None, self.dtype))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def excerpt(self, x: Any, y: Any, rows: np.ndarray, where: str) -> Samples:
        """As `samples`, for these rows of a larger whole, whose numbers an error then gives."""
        try:
            return self.samples(x, y, where)
        except ValueError as error:
            renumbered = re.sub(r"(?<=but row )\d+", lambda n: str(rows[int(n[0])]), str(error))
            raise ValueError(renumbered) from None
