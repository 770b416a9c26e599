"""Several arrays as one matrix with a row a sample, so that whatever moves rows moves them."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array, Shape


class Field(NamedTuple):
    name: Any
    shape: Shape
    """Of one sample."""
    kind: str
    """"f", "i" or "b"."""


class Packed(tuple[int]):
    """The shape of such a row, which also knows its fields. No fields at all stand for None."""

    fields: tuple[Field, ...]
    container: type

    def __new__(cls, fields: tuple[Field, ...], container: type = dict) -> "Packed":
        self = super().__new__(cls, (max(1, sum(math.prod(field.shape) for field in fields)),))
        self.fields, self.container = fields, container
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.fields, self.container

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and self.__getnewargs__() == other.__getnewargs__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.fields)

    def __repr__(self) -> str:
        shapes = {f.name: f"({', '.join(map(str, ('n', *f.shape)))})" for f in self.fields}
        named = (f"{name}={shape}" for name, shape in shapes.items())
        return ", ".join(named if self.container is dict else shapes.values())

    def views(self, matrix: Array) -> list[Array]:
        """Of each field's columns."""
        ends = accumulate(math.prod(field.shape) for field in self.fields)
        return [
            matrix[:, end - math.prod(field.shape) : end].reshape(len(matrix), *field.shape)
            for field, end in zip(self.fields, ends, strict=True)
        ]


def named_parts(value: Any) -> dict[Any, Any] | None:
    """Of a dict, a tuple or a list. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


def shape_of(parts: dict[Any, Array], container: type = dict) -> Packed:
    kinds = (array.dtype.kind.replace("u", "i") for array in parts.values())
    shapes = (array.shape[1:] for array in parts.values())
    return Packed(tuple(map(Field, parts, shapes, kinds)), container)


def unpacked(matrix: Array, shape: Shape) -> Any:
    """As the user gave it, or as the last layer returned it."""
    if not isinstance(shape, Packed):
        return matrix.reshape(len(matrix), *shape)
    if not shape.fields:
        return None
    dtypes = {"f": matrix.dtype, "i": np.dtype(np.int64), "b": np.dtype(bool)}
    pairs = zip(shape.fields, shape.views(matrix), strict=True)
    arrays = {field.name: view.astype(dtypes[field.kind]) for field, view in pairs}
    return arrays if shape.container is dict else shape.container(arrays.values())
