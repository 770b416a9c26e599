"""The ways in which data arrives: arrays, a PyTorch data set, or a loader of batches."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, as_real_array, to_host
from xpnn.data.samples import Samples, checked_samples, checked_weights, with_mean_one

Check: TypeAlias = Callable[[Samples], None]

_ROWS_READ_TOGETHER = 1024


class Piece(NamedTuple):
    """Rows to take, in this order and in batches of this size."""

    samples: Samples
    order: np.ndarray
    batch_size: int


class Feed(ABC):
    @abstractmethod
    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        """One pass over the data, shuffled if `random` is given."""

    @abstractmethod
    def batches(self, batch_size: int) -> int | None:
        """How many a pass has, if that is known."""

    def split(self, fraction: float, random: np.random.Generator) -> tuple["Feed", "Feed"]:
        """The rows to train on, and the fraction held out."""
        raise ValueError("a loader cannot be split by a fraction; pass validation=another_loader")


def _split(rows: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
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
        kept, held = _split(self.samples.order(random), fraction)
        return ArrayFeed(self.samples.subset(kept)), ArrayFeed(self.samples.subset(held))


@dataclass(frozen=True)
class _Reader:
    """Checks batches as they are read."""

    dtype: np.dtype
    check: Check
    needs_y: bool

    def fields(self, item: Any) -> tuple[Any, Any]:
        is_tuple = isinstance(item, tuple | list)
        if not self.needs_y:
            return item[0] if is_tuple else item, None
        if not is_tuple or len(item) != 2:
            raise ValueError("with no y, each item of x must be a pair (x, y)")
        return item[0], item[1]

    def samples(self, x: Any, y: Any, where: str) -> Samples:
        try:
            samples = checked_samples(x, y, None, self.dtype)
            self.check(samples)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        return samples


def _item_array(item: Any) -> Array:
    images = sys.modules.get("PIL.Image")
    if images is not None and isinstance(item, images.Image):
        from torchvision.transforms.functional import to_tensor

        item = to_tensor(item)
    return to_host(as_real_array(item, "an item of the data set"))


@dataclass(frozen=True)
class DatasetFeed(Feed):
    """Items are read afresh in each pass, so that random transforms do their work."""

    dataset: Any
    rows: np.ndarray
    weights: Array | None
    reader: _Reader

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        order = self.rows if random is None else random.permutation(self.rows)
        length = math.ceil(_ROWS_READ_TOGETHER / batch_size) * batch_size
        for start in range(0, len(order), length):
            samples = self._read(order[start : start + length])
            yield Piece(samples, samples.order(), batch_size)

    def _read(self, rows: np.ndarray) -> Samples:
        xs, ys = zip(*(self.reader.fields(self.dataset[row]) for row in rows.tolist()), strict=True)
        x = [_item_array(item) for item in xs]
        y = [_item_array(item) for item in ys] if self.reader.needs_y else None
        try:
            samples = self.reader.samples(x, y, "the data set")
        except ValueError:
            for index, row in enumerate(rows):  # name the item, not its place in the shuffle
                one = slice(index, index + 1)
                self.reader.samples(x[one], y and y[one], f"item {row} of the data set")
            raise
        return samples if self.weights is None else replace(samples, weights=self.weights[rows])

    def batches(self, batch_size: int) -> int:
        return math.ceil(len(self.rows) / batch_size)

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        kept, held = _split(random.permutation(self.rows), fraction)
        return self._subset(kept), self._subset(held)

    def _subset(self, rows: np.ndarray) -> Feed:
        weights = None if self.weights is None else with_mean_one(self.weights, rows)
        return replace(self, rows=rows, weights=weights)


@dataclass(frozen=True)
class LoaderFeed(Feed):
    """The loader decides the batches and their order."""

    loader: Iterable[Any]
    reader: _Reader

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        number = 0
        for number, batch in enumerate(self.loader, 1):
            samples = self.reader.samples(*self.reader.fields(batch), f"batch {number}")
            yield Piece(samples, samples.order(), len(samples))
        if not number:
            raise ValueError("the loader gave no rows")

    def batches(self, batch_size: int) -> int | None:
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except TypeError:  # a DataLoader has __len__ even where its data set has none
            return None


def _is_torch(value: Any, kind: str) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, getattr(data, kind))


def make_feed(
    x: Any, y: Any, sample_weight: Any, *, dtype: np.dtype, check: Check, needs_y: bool
) -> Feed:
    """`check` is run on arrays now, and on the others' batches as they are read."""
    is_loader, is_dataset = _is_torch(x, "DataLoader"), _is_torch(x, "Dataset")
    if not is_loader and not is_dataset:
        if needs_y and y is None:
            raise ValueError("y is missing; only a PyTorch Dataset or DataLoader carries its own")
        samples = checked_samples(x, y, sample_weight, dtype)
        check(samples)
        return ArrayFeed(samples)

    if y is not None:
        raise ValueError(f"a {type(x).__name__} carries its own targets, so y must be left out")
    reader = _Reader(dtype, check, needs_y)
    if is_loader:
        if sample_weight is not None:
            raise ValueError(
                "sample_weight cannot be matched to a loader's rows; pass its data set"
            )
        return LoaderFeed(x, reader)
    if _is_torch(x, "IterableDataset"):
        raise TypeError("an IterableDataset cannot be indexed; wrap it in a DataLoader")
    if type(x) is sys.modules["torch.utils.data"].TensorDataset:
        x, y = reader.fields(x.tensors)
        return make_feed(x, y, sample_weight, dtype=dtype, check=check, needs_y=needs_y)
    if len(x) == 0:
        raise ValueError("the data set has no rows")
    weights = None if sample_weight is None else checked_weights(sample_weight, len(x))
    return DatasetFeed(x, np.arange(len(x)), weights, reader)
