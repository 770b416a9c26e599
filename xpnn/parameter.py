"""A layer's trainable array."""

from __future__ import annotations  # or they would import numpy.random

import weakref
from collections.abc import Callable
from contextvars import ContextVar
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
from xpnn.stored import Stored
from xpnn_kernels.cpu.program import aligned_zeros

DTYPES = {name: np.dtype(name) for name in ("float32", "float64")}

active_tape: ContextVar[Any] = ContextVar("active_tape", default=None)
"""The tape that is being recorded, if any. It says what a parameter is to traced code."""

assigning_in_place = ContextVar("assigning_in_place", default=False)
"""True inside a step, which goes on with the arrays that it was recorded with."""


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


def lender_of(array: np.ndarray) -> np.ndarray:
    """The parameter's own array, if this is what `Parameter.lend` gave for it. Else this one."""
    own = getattr(array.base, "obj", None)
    is_same = type(own) is np.ndarray and own.__array_interface__ == array.__array_interface__
    return own if is_same else array  # type: ignore[return-value]


class Parameter(Stored):
    """Starts as zeros, or as normal noise of deviation `spread`; float64 until it joins a network.

    A layer exists before the network whose seed should decide its weights. So the noise is only a
    draft, which the network draws again unless someone has assigned to it or edited it.
    """

    _internals = (
        *("shape", "_spread", "_trainable", "_value"),
        *("_draft", "_is_assigned", "_loan", "networks"),
    )

    def __init__(self, shape: Shape, spread: float = 0.0, trainable: bool = True) -> None:
        self.shape, self._spread, self._trainable = shape, spread, trainable
        self._value: Array = None
        self._draft: Array = None
        self._is_assigned = False
        self._loan: weakref.ref[np.ndarray] | None = None
        self.networks: list[weakref.ref[Any]] = []
        """Those that have taken it in, in that order."""

    @property
    def trainable(self) -> bool:
        """False for a statistic that its layer keeps up itself."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._trainable = trainable
        self._announce_change()

    @property
    def value(self) -> Array:
        if (tape := active_tape.get()) is not None:
            return tape.read(self)
        if self._value is None:
            self._value = self._draw(np.random.default_rng(), np.dtype(np.float64))
            self._draft = self._value.copy()
        return self._value

    def lend(self) -> Array:
        """The array, for a user. While nobody holds it, an assignment can copy into it."""
        if active_tape.get() is not None:
            return self.value
        if type(array := self.value) is not np.ndarray:
            self._loan = weakref.ref(array)  # for good, since CuPy's views cannot be followed
        if self._loan is None or (lent := self._loan()) is None:
            lent = np.asarray(array.data)  # views of this keep it alive
            self._loan = weakref.ref(lent)
        return lent

    @property
    def is_lent(self) -> bool:
        """Whether a user may still read or edit it through an array that `lend` gave."""
        return self._loan is not None and self._loan() is not None

    def _replace(self, array: Array) -> None:
        self._value, self._loan = array, None
        self._announce_change()

    def _announce_change(self) -> None:
        if self.networks:
            revision.advance()

    def _draw(self, random: np.random.Generator, dtype: np.dtype) -> Array:
        noise = self._spread * random.standard_normal(self.shape) if self._spread else 0
        return _stored(noise, self.shape, dtype)

    def assign(self, values: Any, name: str) -> None:
        """Take a copy of `values`. Arrays that were read earlier keep the old ones."""
        if values is None:
            raise TypeError(f"{name} must be an array of shape {self.shape}, not None")
        if (tape := active_tape.get()) is not None:
            raise tape.refusal_to_assign(name)
        lent = self._loan and self._loan()
        if values is not self._value and values is not lent:  # as `layer.weights -= step` does
            array = as_real_array(values, name)
            if array.ndim and squeezed(array.shape) != squeezed(self.shape):
                raise ValueError(f"{name} has shape {self.shape}, and cannot take {array.shape}")
            array = array.reshape(self.shape) if array.ndim else array
            is_unheld = type(self._value) is np.ndarray and lent is None
            if is_unheld or (self._value is not None and assigning_in_place.get()):
                self._value[...] = beside(array, self._value)
            else:
                dtype = np.dtype(np.float64) if self._value is None else self._value.dtype
                self._replace(beside(_stored(array, self.shape, dtype), self._value))
        self._is_assigned = True

    def scale(self, factor: float) -> None:
        """Multiply it, or the noise that it will be drawn as."""
        self._spread *= factor
        for array in (self._value, self._draft):
            if array is not None:
                array *= factor

    @property
    def _is_draft(self) -> bool:
        return self._value is None or (
            self._draft is not None
            and not self._is_assigned
            and np.array_equal(self._value, self._draft)
        )

    @property
    def is_scaled_draft(self) -> bool:
        """Whether someone has multiplied its draft, which no seed decided."""
        if self._draft is None or self._draft.size < 2 or not self._draft.all() or self._is_draft:
            return False
        ratios = to_host(self._value) / self._draft
        return bool(ratios.flat[0] not in (0, 1) and np.allclose(ratios, ratios.flat[0], 1e-9, 0))

    def join(self, dtype: np.dtype, random: Callable[[], np.random.Generator]) -> None:
        if self._is_draft:
            self._replace(self._draw(random(), dtype))
        elif self._value.dtype != dtype:
            self._replace(beside(_stored(self._value, self.shape, dtype), self._value))
        self._draft = None

    def move_to(self, array: Array) -> None:
        """From now on, be `array`: the same values, on whatever device."""
        if array is not self._value:
            self._draft = None
            self._replace(array)

    def _describe(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "spread": self._spread,
            "trainable": self._trainable,
            "value": to_host(self._value),
            "draft": self._draft,
            "is_assigned": self._is_assigned,
        }

    def _restore(self, form: dict[str, Any]) -> None:
        Parameter.__init__(self, form["shape"], form["spread"], form["trainable"])
        self._value, self._draft = (
            None if array is None else aligned_copy(array)
            for array in (form["value"], form["draft"])
        )
        self._is_assigned = form["is_assigned"]
