"""The stand-in for an array that traced code is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from xpnn.backend.arrays import Shape, to_host
from xpnn.tracing.tape import Node, current, escaped, refusal

UFUNCS: dict[str, Callable[..., Any]] = {}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""What NumPy's functions do with traced arrays. The other modules of this package fill them."""

_OTHER_WAYS = "write it with the NumPy that docs/tracing.md lists, or give the layer a backward"
_NO_NUMBER = (
    "a traced array has no value to make a Python number of",
    "keep it as an array, with np's functions in place of math's, and xpnn.constant(a)[i] to index",
)
_METHODS = {
    *("sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "cumsum"),
    *("swapaxes", "squeeze", "ravel", "repeat", "take", "clip", "dot", "copy"),
}


def implements(*functions: Any) -> Callable[[Callable[..., Any]], Any]:
    def register(implementation: Callable[..., Any]) -> Any:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


class _Memory:
    """What an array and its views would share."""

    version = 0


class Traced(NDArrayOperatorsMixin):
    """It has a shape and a dtype but no values. What is done with it goes on the tape."""

    is_traced = True
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node, base: Traced | None = None) -> None:
        self._node = node
        self._memory: _Memory = _Memory() if base is None else base._memory
        self._version = self._memory.version
        self._is_parameter: bool = node.op == "parameter" if base is None else base._is_parameter

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code which asks `isinstance(x, np.ndarray)` takes its usual branch."""
        return np.ndarray

    @property
    def node(self) -> Node:
        nodes, node = current().nodes, self._node
        if node.number >= len(nodes) or nodes[node.number] is not node:
            raise escaped()
        if self._version != self._memory.version:
            raise refusal(
                "this array shares memory with one that has since been changed in place",
                "write `a = a + b` in place of `a += b`",
            )
        return node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def kind(self) -> str:
        return self._node.kind

    @property
    def dtype(self) -> np.dtype:
        return current().dtype if self.kind == "f" else np.dtype(bool if self.kind == "b" else int)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Traced:
        return FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Traced:
        return self.ravel().copy()

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        return FUNCTIONS["astype"](self, dtype, copy)

    def activated(self, name: str) -> Traced:
        """By the built-in activation of that name."""
        return FUNCTIONS["activation"](self, name)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            function = getattr(np, name)
            return lambda *args, **options: _call(function, (self, *args), options)
        if name in ("item", "tolist"):
            self._refuse_value()
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise refusal(f"an array's .{name} cannot be traced", _OTHER_WAYS)
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        return FUNCTIONS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise refusal(
            "assigning to a part of an array cannot be traced",
            "build the new array with np.where, np.concatenate or np.stack",
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        if method != "__call__" or options or ufunc.__name__ not in UFUNCS:
            part = f".{method}" * (method != "__call__") + "".join(f" with {o}=" for o in options)
            raise refusal(f"{ufunc.__name__}{part} cannot be traced", _OTHER_WAYS)
        result = UFUNCS[ufunc.__name__](*args)
        return result if out is None else _overwritten(out[0], result)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise refusal(
            "a traced array has no values to make a plain array of, or to index one with",
            "drop np.asarray, use np.stack for np.array([...]), and xpnn.constant(a)[i] for a[i]",
        )

    def __bool__(self) -> NoReturn:
        _refuse_for_good(
            "traced code cannot branch on an array's values",
            "compute both sides, and choose with np.where(condition, a, b)",
        )

    def _refuse_value(self, *arguments: Any) -> NoReturn:
        _refuse_for_good(*_NO_NUMBER)

    __float__ = __int__ = __complex__ = __round__ = _refuse_value

    def __index__(self) -> NoReturn:
        """NumPy tries this before it tries an array, so this refusal may be caught."""
        raise refusal(*_NO_NUMBER)

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"


def _refuse_for_good(fault: str, cure: str) -> NoReturn:
    current().value_asked = error = refusal(fault, cure)
    raise error


def _call(function: Any, args: Any, options: Any) -> Any:
    name = f"np.{function.__name__}"
    if function not in FUNCTIONS:
        raise refusal(f"{name} cannot be traced", _OTHER_WAYS)
    try:
        return FUNCTIONS[function](*args, **options)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise refusal(f"{name} cannot be traced with these arguments", _OTHER_WAYS) from error


def _overwritten(target: Any, result: Traced) -> Traced:
    """As `a += b` does it. Views of `a` would change too, so using one of those is refused."""
    if not is_traced(target) or target._is_parameter:
        raise refusal(
            "traced code cannot change a parameter or a plain array in place",
            "write `a = a + b` in place of `a += b`",
        )
    if result.shape != target.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {target.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    if "bif".index(result.kind) > "bif".index(target.kind):
        raise TypeError(f"Cannot cast ufunc output from {result.dtype} to {target.dtype}")
    if target.shape:  # NumPy's sums give scalars, which have no memory to change
        target._memory.version = target._version = target._memory.version + 1
        target._node = result.node
        return target
    return result


def is_traced(value: Any) -> bool:
    return type(value) is Traced


def lift(value: Any) -> Traced:
    """Any number or array, as a traced one."""
    if type(value) is Traced:
        return value
    tape = current()
    if isinstance(value, list | tuple) and any(map(_holds_traced, value)):
        return FUNCTIONS[np.stack](value)
    array = np.asarray(to_host(value))
    if array.dtype.kind not in "biuf":
        raise refusal(f"an array of {array.dtype} cannot be traced", "use real numbers")
    kind = array.dtype.kind.replace("u", "i")
    if tape.is_in_library and not array.shape:
        return Traced(tape.add("literal", (), (), kind, float(array)))
    return Traced(tape.constant(array, kind))


def _holds_traced(value: Any) -> bool:
    return any(map(_holds_traced, value)) if isinstance(value, list | tuple) else is_traced(value)


def emit(
    op: str,
    args: list[Traced],
    shape: Shape,
    kind: str | None = None,
    setting: Any = None,
    is_view: bool = False,
) -> Traced:
    """Put a primitive on the tape. By default it has its first argument's kind."""
    nodes = [arg.node for arg in args]
    node = current().add(op, nodes, tuple(shape), kind or args[0].kind, setting)
    return Traced(node, args[0] if is_view else None)


def widest(*kinds: str) -> str:
    return max(kinds, key="bif".index)


def blank(shape: Shape) -> np.ndarray:
    """An array that takes no memory, on which NumPy itself can work out a shape or refuse one."""
    return np.ndarray(shape, bool, b"\0", strides=(0,) * len(shape))
