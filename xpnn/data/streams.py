"""A source of batches: a DataLoader, any other iterable, or a function that returns one."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpnn.backend.arrays import as_real_array, is_sparse
from xpnn.data.feeds import Feed, Piece, Reader
from xpnn.data.samples import Samples

# Checking and starting a run cost as much as several small steps, so batches share them.
_BATCHES_READ_TOGETHER = 64
_BYTES_READ_TOGETHER = 2 << 20

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__")


def is_stream(value: Any) -> bool:
    if isinstance(value, Sequence | Mapping | set | frozenset) or is_sparse(value):
        return False
    is_array = any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    return not is_array and (isinstance(value, Iterable) or callable(value))


def is_list_of_batches(value: Any) -> bool:
    """Whether it starts with a pair of arrays, the first of which has rows and columns."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, list | tuple) or len(first) != 2:
        return False
    if isinstance(first[0], Mapping) or isinstance(first[1], Mapping):
        return True
    shape = getattr(first[0], "shape", ())
    return len(shape) > 1 and np.shape(first[1])[:1] == shape[:1]


def _plain_arrays(fields: Sequence[Any]) -> list[np.ndarray] | None:
    """None for what cannot join other batches: sparse, on a GPU, or wrong in some way."""
    try:
        arrays = [as_real_array(field, "a batch") for field in fields if field is not None]
    except (TypeError, ValueError):
        return None
    plain = all(type(a) is np.ndarray and a.ndim and a.size for a in arrays)
    return arrays if plain and len({len(array) for array in arrays}) == 1 else None


class _Group:
    """Copies of consecutive batches of one shape. Their source may reuse its own arrays."""

    def __init__(self, like: list[np.ndarray], first_number: int) -> None:
        fitting = _BYTES_READ_TOGETHER // sum(array.nbytes for array in like)
        room = max(1, min(fitting, _BATCHES_READ_TOGETHER))
        self._stacks = [np.empty((room, *array.shape), array.dtype) for array in like]
        self._kinds = [(array.shape, array.dtype) for array in like]
        self._first_number, self._count = first_number, 0

    def suits(self, arrays: list[np.ndarray] | None) -> bool:
        return arrays is not None and [(a.shape, a.dtype) for a in arrays] == self._kinds

    def add(self, arrays: list[np.ndarray]) -> None:
        for stack, array in zip(self._stacks, arrays, strict=True):
            stack[self._count] = array
        self._count += 1

    @property
    def is_full(self) -> bool:
        return self._count == len(self._stacks[0])

    def piece(self, reader: Reader) -> Piece:
        def checked(start: int, stop: int) -> Samples:
            x, *y = (stack[start:stop].reshape(-1, *stack.shape[2:]) for stack in self._stacks)
            return reader.samples(x, y[0] if y else None, f"batch {self._first_number + start}")

        try:
            samples = checked(0, self._count)
        except ValueError:
            for index in range(self._count):  # find the batch at fault
                checked(index, index + 1)
            raise
        return Piece(samples, samples.order(), self._stacks[0].shape[1])


@dataclass(frozen=True)
class StreamFeed(Feed):
    """The source decides the batches and their order."""

    source: Any
    reader: Reader

    def pieces(self, batch_size: int, random: np.random.Generator | None) -> Iterator[Piece]:
        group, number = None, 0
        batches = self.source if isinstance(self.source, Iterable) else self.source()
        for number, batch in enumerate(batches, 1):
            x, y = self.reader.fields(batch)
            if self.reader.needs_y and y is None:
                raise ValueError(f"batch {number}: y is missing")
            arrays = _plain_arrays((x, y))
            if group is not None and not group.suits(arrays):
                yield group.piece(self.reader)
                group = None
            if arrays is None:
                samples = self.reader.samples(x, y, f"batch {number}")
                yield Piece(samples, samples.order(), len(samples))
                continue
            group = group or _Group(arrays, number)
            group.add(arrays)
            if group.is_full:
                yield group.piece(self.reader)
                group = None
        if group is not None:
            yield group.piece(self.reader)
        if not number:
            raise ValueError("the source of batches gave no rows; it must start anew on each pass")

    def batches(self, batch_size: int) -> int | None:
        try:
            return len(self.source)
        except TypeError:  # a DataLoader has __len__ even where its data set has none
            return None

    def require_rereading(self, purpose: str) -> None:
        if isinstance(self.source, Iterator):
            raise ValueError(
                f"a {type(self.source).__name__} can be read only once, which is not enough for "
                f"{purpose}; pass a function that returns a new one, or a list of the batches"
            )
