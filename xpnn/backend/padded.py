"""Following a mask outside a network, where layers are called by hand on plain arrays."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array

_masks: dict[int, Array] = {}
"""Of each array that has one, by `id`, while it lives."""

_KEEP_STEPS = np.where, np.clip, np.concatenate, np.copy


class Padded(np.ndarray):
    """Made from padded sequences. Elementwise arithmetic hands its mask on.

    After anything that may move steps it has none, and a layer that needs one says so.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outs = options.get("out", ())
        options = {name: _plain(option) for name, option in options.items()}
        result = getattr(ufunc, method)(*_plain(inputs), **options)
        in_step = inputs[:1] if ufunc.signature else inputs  # a product sums over its right's rows
        result = outs[0] if len(outs) == 1 else result
        return derived(result, in_step if method == "__call__" else ())

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, _plain(args), options)
        if function in (np.zeros_like, np.ones_like, np.empty_like, np.full_like):
            return result
        given = args[0] if function is np.concatenate else args
        return derived(result, given if function in _KEEP_STEPS else ())

    def copy(self, *args: Any, **options: Any) -> Any:
        return derived(_plain(self).copy(*args, **options), [self])

    def astype(self, *args: Any, **options: Any) -> Any:
        return derived(_plain(self).astype(*args, **options), [self])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_plain(self))


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, Padded) else value


def _noted(array: Array, mask: Array) -> Array:
    _masks[id(array)] = mask
    weakref.finalize(array, _masks.pop, id(array), None)
    return array


def derived(result: Any, sources: Sequence[Any]) -> Any:
    """What was made from padded sequences, with the masks of those whose steps it has kept."""
    if type(result) in (tuple, list):
        return type(result)(derived(part, ()) for part in result)
    if not isinstance(result, np.ndarray) or result.ndim < 2 or result.dtype.kind != "f":
        return result
    alike = (one for one in sources if id(one) in _masks and one.ndim == result.ndim)
    masks = [_masks[id(one)] for one in alike if one.shape[:2] == result.shape[:2]]
    result = result if isinstance(result, Padded) else result.view(Padded)
    return _noted(result, np.logical_and.reduce(masks)) if masks else result


def remember_mask(output: Array, mask: Array | None) -> Array:
    if mask is None:
        return output
    mask = mask.reshape(mask.shape[:2]) > 0
    has_padding = isinstance(output, np.ndarray) and not mask.all()
    return _noted(output.view(Padded) if has_padding else output, mask)


def has_lost_mask(x: object) -> bool:
    return isinstance(x, Padded) and id(x) not in _masks


def remembered_mask(x: Any, is_needed: bool = True) -> Array | None:
    if is_needed and has_lost_mask(x) and x.ndim == 3:
        raise ValueError(
            "these sequences were made from padded ones by code that may have moved their steps, "
            "so their mask is not known; pass mask=, which is true where a step counts"
        )
    return _masks.get(id(x))
