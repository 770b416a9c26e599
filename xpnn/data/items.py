"""A PyTorch data set, which is read an item at a time."""

from __future__ import annotations  # or they would import numpy.random

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, as_real_array, is_torch_tensor, to_host
from xpnn.data.feeds import Feed, Piece, Reader, split_rows
from xpnn.data.samples import Samples, with_mean_one

_ROWS_READ_TOGETHER = 1024
_BYTES_READ_TOGETHER = 4 << 20


def _is_picture(item: Any) -> bool:
    images = sys.modules.get("PIL.Image")
    return images is not None and isinstance(item, images.Image)


def _item_array(item: Any) -> Array:
    if _is_picture(item):
        from torchvision.transforms.functional import to_tensor

        item = to_tensor(item)
    return to_host(as_real_array(item, "an item of the data set"))


def _stacked(items: Sequence[Any]) -> Any:
    """The common kinds of item are converted all at once, which is several times quicker."""
    with contextlib.suppress(RuntimeError, ValueError):  # unequal shapes are reported later
        if all(map(is_torch_tensor, items)):
            return sys.modules["torch"].stack(items).cpu()
        if all(_is_picture(item) and item.mode in ("L", "RGB") for item in items):
            pixels = np.stack([np.atleast_3d(item) for item in items]).transpose(0, 3, 1, 2)
            return np.divide(pixels, np.float32(255), order="C")
    return [item if type(item) in (int, float) else _item_array(item) for item in items]


@dataclass(frozen=True)
class DatasetFeed(Feed):
    """Items are read afresh in each pass, so that random transforms do their work."""

    dataset: Any
    rows: np.ndarray
    weights: Array | None
    reader: Reader

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        order = self.rows if random is None else random.permutation(self.rows)
        start, length = 0, batch_size  # the first batch shows how large a row is
        while start < len(order):
            samples = self._read(order[start : start + length])
            yield Piece(samples, samples.order(), batch_size)
            start += length
            rows = min(_ROWS_READ_TOGETHER, _BYTES_READ_TOGETHER / samples.x[0].nbytes)
            length = math.ceil(rows / batch_size) * batch_size

    def _read(self, rows: np.ndarray) -> Samples:
        read_all, numbers = getattr(self.dataset, "__getitems__", None), rows.tolist()
        items = read_all(numbers) if read_all else [self.dataset[row] for row in numbers]
        xs, ys = zip(*map(self.reader.fields, items), strict=True)
        x, y = _stacked(xs), _stacked(ys) if self.reader.needs_y else None
        try:
            samples = self.reader.samples(x, y, "the data set")
        except ValueError:
            for index, row in enumerate(rows):  # name the item, not its place in the shuffle
                one = slice(index, index + 1)
                target = None if y is None else y[one]
                self.reader.samples(x[one], target, f"item {row} of the data set")
            raise
        return samples if self.weights is None else replace(samples, weights=self.weights[rows])

    def batches(self, batch_size: int) -> int:
        return math.ceil(len(self.rows) / batch_size)

    def split(self, fraction: float, random: np.random.Generator) -> tuple[Feed, Feed]:
        kept, held = split_rows(random.permutation(self.rows), fraction)
        return self._subset(kept), self._subset(held)

    def _subset(self, rows: np.ndarray) -> Feed:
        weights = None if self.weights is None else with_mean_one(self.weights, rows)
        return replace(self, rows=rows, weights=weights)
