"""A layer's trainable array."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn import revision
from xpnn.backend.arrays import (
    Array,
    Shape,
    as_real_array,
    beside,
    lies_on_gpu,
    squeezed,
    to_device,
    to_host,
)
from xpnn_kernels.cpu.program import aligned_zeros


def _stored(values: Array, shape: Shape, dtype: np.dtype) -> Array:
    array = aligned_zeros(shape, dtype)
    array[...] = to_host(values)
    return array


def aligned_copy(array: Array) -> Array:
    """For arrays from a pickle, which may be unaligned or read-only."""
    return _stored(array, array.shape, array.dtype)


def stored_on(array: Array, device: str) -> Array:
    """The array itself if it is on that device, and else a copy as the kernels there want it."""
    if device == "cpu" and lies_on_gpu(array):
        return aligned_copy(array)
    return to_device(array, device)


class Parameter:
    """Starts as zeros, or as normal noise of deviation `spread`; float64 until it joins a network.

    A layer exists before the network whose seed should decide its weights. So the noise is only a
    draft, which the network draws again unless someone has assigned to it or edited it.
    """

    def __init__(self, shape: Shape, spread: float = 0.0, trainable: bool = True) -> None:
        self.shape = shape
        self.trainable = trainable
        """False for a statistic that its layer keeps up itself."""
        self._spread = spread
        self._value: Array = None
        self._draft: Array = None

    @property
    def value(self) -> Array:
        if self._value is None:
            self._value = self._draw(np.random.default_rng(), np.dtype(np.float64))
            self._draft = self._value.copy()
        return self._value

    def _draw(self, random: np.random.Generator, dtype: np.dtype) -> Array:
        noise = random.normal(0, self._spread, self.shape) if self._spread else 0
        return _stored(noise, self.shape, dtype)

    def assign(self, values: Any, name: str) -> None:
        """Take a copy of `values`. Arrays that were read earlier keep the old ones."""
        if values is not self._value:  # `layer.weights -= step` assigns the array to itself
            array = as_real_array(values, name)
            if array.ndim and squeezed(array.shape) != squeezed(self.shape):
                raise ValueError(f"{name} has shape {self.shape}, and cannot take {array.shape}")
            dtype = np.dtype(np.float64) if self._value is None else self._value.dtype
            array = array.reshape(self.shape) if array.ndim else array
            self._value = beside(_stored(array, self.shape, dtype), self._value)
            revision.advance()
        self._draft = None

    def join(self, dtype: np.dtype, random: Callable[[], np.random.Generator]) -> None:
        if self._value is None or (
            self._draft is not None and np.array_equal(self._value, self._draft)
        ):
            self._value = self._draw(random(), dtype)
        elif self._value.dtype != dtype:
            self._value = beside(_stored(self._value, self.shape, dtype), self._value)
            revision.advance()
        self._draft = None

    def move_to(self, array: Array) -> None:
        """From now on, be `array`: the same values, on whatever device."""
        if array is not self._value:
            self._value, self._draft = array, None
            revision.advance()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_value": to_host(self._value)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        if self._value is not None:
            self._value = aligned_copy(self._value)
