"""Stand-ins for arrays, for recording a step before its memory exists."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xpnn.backend.arrays import Array, Shape, get_array_module


@dataclass(eq=False)
class Buffer:
    """A run of elements. One without storage is a temporary, and gets a place in the arena."""

    size: int
    dtype: np.dtype
    storage: Array = None
    is_temporary: bool = False


def _contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer, counted in elements. It moves on by `step_stride` each step."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    step_stride: int = 0

    @classmethod
    def temporary(cls, shape: Shape, dtype: np.dtype) -> "Tensor":
        buffer = Buffer(math.prod(shape), dtype, is_temporary=True)
        return cls(buffer, shape, _contiguous_strides(shape))

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        assert array.flags.c_contiguous
        buffer = Buffer(array.size, array.dtype, array.reshape(-1))
        return cls(buffer, array.shape, _contiguous_strides(array.shape))

    @classmethod
    def by_step(cls, table: Array) -> "Tensor":
        """Stands for `table[step]`."""
        whole = cls.of(table)
        return cls(whole.buffer, whole.shape[1:], whole.strides[1:], 0, whole.strides[0])

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def extent(self) -> range:
        """From the first element of the buffer that it touches to the last."""
        axes = zip(self.shape, self.strides, strict=True)
        last = sum((size - 1) * stride for size, stride in axes)
        return range(self.offset, self.offset + last + 1)

    def reshape(self, *shape: int) -> "Tensor":
        shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        if math.prod(shape) != self.size or not self.is_contiguous:
            raise ValueError(f"cannot view {self.shape}, with strides {self.strides}, as {shape}")
        return replace(self, shape=shape, strides=_contiguous_strides(shape))

    def transpose(self, *axes: int) -> "Tensor":
        shape, strides = (
            tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides)
        )
        return Tensor(self.buffer, shape, strides, self.offset, self.step_stride)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> "Tensor":
        key = key if isinstance(key, tuple) else (key,)
        shape, strides, offset = [], [], self.offset
        key += (slice(None),) * (self.ndim - len(key))
        for size, stride, part in zip(self.shape, self.strides, key, strict=True):
            kept = range(size)[part]
            if isinstance(kept, int):
                offset += kept * stride
            else:
                offset += kept.start * stride
                shape.append(len(kept))
                strides.append(kept.step * stride)
        return Tensor(self.buffer, tuple(shape), tuple(strides), offset, self.step_stride)

    def array(self, step: int) -> Array:
        """The memory that it stands for, once the plan has been given its arena."""
        return self._arrays[step if self.step_stride else 0]

    @cached_property
    def _arrays(self) -> Array:
        storage = self.buffer.storage
        assert storage is not None
        steps = self.buffer.size // self.step_stride if self.step_stride else 1
        strides = [stride * self.dtype.itemsize for stride in (self.step_stride, *self.strides)]
        as_strided = get_array_module(storage).lib.stride_tricks.as_strided
        return as_strided(storage[self.offset :], (steps, *self.shape), strides)
