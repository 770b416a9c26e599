"""The files that a fitted estimator can be written to."""

from abc import abstractmethod
from typing import Any

from sklearn.utils.validation import check_is_fitted

from xpnn.io.atomic import PathLike, write_atomically
from xpnn.io.estimator_file import serialise
from xpnn.stored import Stored


class Portable(Stored):
    """Its model file holds the same state as its pickle."""

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `xpnn.load` reads it, and runs no code from it.

        The file has the settings, the encoding of the columns, the weights and the labels.
        """
        check_is_fitted(self)
        write_atomically(path, *serialise(self))

    def export_onnx(self, path: PathLike) -> None:
        """Write an ONNX model that goes from raw columns to the answer.

        After a fit on a frame, it has an input of shape (rows,) under each column's name: floats
        with NaN for a gap, or strings with "" for one. After a fit on an array of numbers, it has
        the matrix "input". The outputs are "prediction", or "label" and "probabilities".
        """
        check_is_fitted(self)
        write_atomically(path, self._to_onnx())

    @abstractmethod
    def _to_onnx(self) -> bytes: ...

    @abstractmethod
    def _require_sound(self) -> None:
        """Raise ValueError unless the parts that a file gave fit each other."""

    @classmethod
    def _placed(cls, state: dict[str, Any], device: str) -> dict[str, Any]:
        """The stored state, for an estimator that is to run on this device."""
        return state | {"device": device}
