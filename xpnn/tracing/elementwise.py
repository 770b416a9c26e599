"""Primitives that work on each element, and the ufuncs and activations that are made of them."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np

from xpnn.tracing.array import FUNCTIONS, UFUNCS, Traced, emit, implements, is_traced, lift, widest
from xpnn.tracing.rules import RULES, Rule, derivative
from xpnn.tracing.tape import current, refusal, user_site
from xpnn.tracing.views import broadcast_to, reshape
from xpnn_kernels.formulas import Formula, activations
from xpnn_kernels.formulas import traced as formulas

_MOST_MULTIPLICATIONS = 16


class Elementwise(NamedTuple):
    formula: Formula
    kind: str | None
    """Of its result. None for that of its widest argument."""
    is_cheap: bool
    """Whether computing it again costs less than storing it."""


ELEMENTWISE: dict[str, Elementwise] = {}


def apply(op: str, *values: Any, kind: str | None = None) -> Traced:
    """An operand that was only broadcast is taken as it was, since that is less to compute on."""
    args = list(map(lift, values))
    try:
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
    except ValueError:
        shapes = " ".join(str(arg.shape).replace(" ", "") for arg in args)
        raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
    kind = kind or ELEMENTWISE[op].kind or widest(*(arg.kind for arg in args))
    args = [Traced(arg.node.args[0]) if arg.node.op == "broadcast" else arg for arg in args]
    if all(arg.node.op == "literal" for arg in args):
        with np.errstate(all="ignore"):
            value = ELEMENTWISE[op].formula(*(np.float64(arg.node.setting) for arg in args))
        result = emit("literal", [], (), kind, float(value))
    else:
        result = emit(op, args, np.broadcast_shapes(*(arg.shape for arg in args)), kind)
    return result if result.shape == shape else Traced(broadcast_to(result, shape).node)


def _primitive(
    op: str, formula: Formula, rule: Rule | None, kind: str | None = None, is_cheap: bool = False
) -> None:
    ELEMENTWISE[op] = Elementwise(formula, kind, is_cheap)
    UFUNCS[op] = partial(apply, op)
    if rule is not None:
        RULES[op] = rule


def library(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of arrays in which any other number is part of the formula."""

    @wraps(function)
    def of_traced(*values: Any) -> Any:
        args = list(map(lift, values))
        with current().in_library():
            return function(*args)

    return of_traced


def _larger(error: Any, a: Any, b: Any) -> Any:
    """The share of the error for `a` in maximum(a, b). A tie splits it, as in PyTorch."""
    return np.where(a < b, 0, np.where(a == b, 0.5 * error, error))


def _power_slopes(error: Any, y: Any, base: Any, exponent: Any) -> Any:
    by_base = np.where(exponent == 0, 0, error * exponent * apply("pow", base, exponent - 1))
    return [by_base, error * y * np.log(np.where(base == 0, 1, base))]


def _sigmoid(x: Any) -> Traced:
    return apply("sigmoid", x)


_cheap = partial(_primitive, is_cheap=True)
_smooth = partial(_primitive, kind="f")

_cheap("add", np.add, lambda g, y, a, b: [g, g])
_cheap("subtract", np.subtract, lambda g, y, a, b: [g, -g])
_cheap("multiply", np.multiply, lambda g, y, a, b: [g * b, g * a])
_cheap("negative", np.negative, lambda g, y, x: [-g])
_cheap("absolute", np.absolute, lambda g, y, x: [g * np.sign(x)])
_cheap("maximum", np.maximum, lambda g, y, a, b: [_larger(g, a, b), _larger(g, b, a)])
_cheap("minimum", np.minimum, lambda g, y, a, b: [_larger(g, b, a), _larger(g, a, b)])
_cheap("where", formulas.where, lambda g, y, c, a, b: [None, np.where(c, g, 0), np.where(c, 0, g)])
_cheap("relu", activations.relu, lambda g, y, x: [activations.relu_backward(g, y)])
_cheap("sign", np.sign, None)
_cheap("floor", np.floor, None)
for _name in ("less", "less_equal", "greater", "greater_equal", "equal"):
    _cheap(_name, formulas.as_number(getattr(np, _name)), None, "b")
_smooth("divide", np.divide, lambda g, y, a, b: [g / b, -(g / b) * y])
_smooth("sqrt", np.sqrt, lambda g, y, x: [0.5 * g / y])
_smooth("exp", np.exp, lambda g, y, x: [g * y])
_smooth("expm1", np.expm1, lambda g, y, x: [g * np.exp(x)])
_smooth("log", np.log, lambda g, y, x: [g / x])
_smooth("log1p", np.log1p, lambda g, y, x: [g / (1 + x)])
_smooth("sin", np.sin, lambda g, y, x: [g * np.cos(x)])
_smooth("cos", np.cos, lambda g, y, x: [-g * np.sin(x)])
_smooth("tanh", np.tanh, lambda g, y, x: [activations.tanh_backward(g, y)])
_smooth("erfc", formulas.erfc, lambda g, y, x: [g * np.exp(-x * x) * (-2 / math.sqrt(math.pi))])
_smooth("normal_cdf", activations.normal_cdf, lambda g, y, x: [g * activations.normal_density(x)])
_smooth("pow", formulas.power, _power_slopes)
# These three are written with abs and maximum, whose own slopes would be wrong at exactly zero.
_smooth("sigmoid", activations.sigmoid, lambda g, y, x: [activations.sigmoid_backward(g, y)])
_smooth("softplus", activations.softplus, lambda g, y, x: [g * _sigmoid(x)])
_smooth(
    "logaddexp", formulas.logaddexp, lambda g, y, a, b: [g * _sigmoid(a - b), g * _sigmoid(b - a)]
)


def identity(op: str, x: Traced, *others: Traced, kind: str | None = None, mark: Any = None) -> Any:
    """The value of `x` with another rule for its derivative. No kernel sees it."""
    return emit(op, [x, *others], x.shape, kind, mark)


IDENTITIES = {"stop", "same", "softmax", "sloped"}
RULES["same"] = lambda g, y, x: [g]
RULES["sloped"] = lambda g, y, value, x, slope: [None, g * slope, None]


def stop(x: Any, kind: str | None = None) -> Traced:
    return identity("stop", lift(x), kind=kind)


def _add(a: Any, b: Any) -> Traced:
    """A row added to a product is its bias, which the product's kernel starts from."""
    a, b = lift(a), lift(b)
    if a.kind == b.kind == "b":
        return apply("maximum", a, b)
    for product, bias in ((a, b), (b, a)):
        node = product.node
        is_row = 0 < bias.ndim <= product.ndim and bias.size == bias.shape[-1] == product.shape[-1]
        if node.op == "dense" and len(node.args) == 2 and is_row:
            args = [*map(Traced, node.args), reshape(bias, -1)]
            return emit("dense", args, product.shape, widest(a.kind, b.kind))
    return apply("add", a, b)


def _multiply(a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    for one, other in ((a, b), (b, a)):  # a gradient starts from ones
        node = one.node.args[0] if one.node.op == "broadcast" else one.node
        if node.op == "literal" and node.setting == 1 and other.kind == "f":
            return Traced(broadcast_to(other, np.broadcast_shapes(a.shape, b.shape)).node)
    return apply("multiply", a, b)


def _power(x: Any, exponent: Any) -> Traced:
    x = lift(x)
    if is_traced(exponent) or np.ndim(exponent):
        return apply("pow", x, exponent)
    if isinstance(exponent, float | np.floating):
        x = x.astype(float)
    if exponent == 0.5:
        return np.sqrt(x)
    if exponent % 1 or abs(exponent) > _MOST_MULTIPLICATIONS:
        return apply("pow", x, exponent)
    if exponent < 0:
        return UFUNCS["reciprocal"](_power(x, -exponent))
    if exponent < 2:
        return x.copy() if exponent else np.ones_like(x)
    half = _power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


@library
def _truth(x: Traced) -> Traced:
    return x if x.kind == "b" else apply("subtract", 1, x == 0, kind="b")


@library
def _not(x: Traced) -> Traced:
    return x == 0


def _of_booleans(name: str, logical: Callable[..., Traced]) -> Callable[..., Traced]:
    def bitwise(*values: Any) -> Traced:
        if any(lift(value).kind != "b" for value in values):
            raise refusal(f"{name} can be traced only for booleans", "compare first, as x != 0")
        return logical(*values)

    return bitwise


def _floor_divide(a: Traced, b: Traced) -> Traced:
    """A hash takes the last digits of a large whole number, which a float may have rounded off."""
    tape, kind = current(), widest("i", a.kind, b.kind)
    if kind == "i":
        most = tape.largest_whole
        fault = f"{user_site()}: {tape.dtype} cannot divide whole numbers past {most:,} exactly"
        a = FUNCTIONS["checked"](a, 1 - most, most, OverflowError, fault)
    return apply("floor", a / b, kind=kind)


_LOGIC: dict[str, Callable[..., Traced]] = {
    "and": lambda a, b: apply("minimum", _truth(a), _truth(b)),
    "or": lambda a, b: apply("maximum", _truth(a), _truth(b)),
    "xor": lambda a, b: _truth(a) != _truth(b),
}
_COMPOSED: dict[str, Callable[..., Traced]] = {
    "positive": lambda x: x.copy(),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "fabs": np.absolute,
    "ceil": lambda x: -np.floor(-x),
    "trunc": lambda x: np.sign(x) * np.floor(np.absolute(x)),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - (a // b) * b,
    "not_equal": lambda a, b: (a == b) == 0,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: np.absolute(x) < math.inf,
    "isinf": lambda x: np.absolute(x) == math.inf,
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: 0.5 * (np.expm1(x) - np.expm1(-x)),
    "cosh": lambda x: 0.5 * (np.exp(x) + np.exp(-x)),
    "erf": lambda x: 1 - apply("erfc", x),
    "ndtr": partial(apply, "normal_cdf"),
    "expit": _sigmoid,
}
UFUNCS.update({name: library(function) for name, function in _COMPOSED.items()})
UFUNCS.update(add=_add, multiply=_multiply, power=_power, logical_not=_not)
UFUNCS["invert"] = _of_booleans("~", _not)
for _name, _function in _LOGIC.items():
    UFUNCS[f"logical_{_name}"] = _function
    UFUNCS[f"bitwise_{_name}"] = _of_booleans(f"bitwise_{_name}", _function)


@implements(np.where)
def where(condition: Any, a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    condition = _truth(condition)
    node = condition.node.args[0] if condition.node.op == "broadcast" else condition.node
    if node.op == "literal":  # a formula needs an array here
        condition = broadcast_to(
            Traced(current().constant(np.array(node.setting), "b")), condition.shape
        )
    return apply("where", condition, a, b, kind=widest(a.kind, b.kind))


@implements(np.clip)
def clip(
    x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    """At a bound the slope is PyTorch's: none for a number, and half for an array."""
    x = lift(x).copy()
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    for bound, pick, passes in zip(
        bounds, (np.maximum, np.minimum), (np.less_equal, np.greater_equal), strict=True
    ):
        if is_traced(bound) or np.ndim(bound):
            x = pick(x, bound)
        elif bound is not None:
            x = where(passes(x, number := lift(bound)), number, x)
    return x


@implements("astype", getattr(np, "astype", None))
def astype(x: Traced, dtype: Any, copy: bool = True) -> Traced:
    kind = np.dtype(dtype).kind.replace("u", "i")
    if kind not in "bif":
        raise refusal(f"an array of {np.dtype(dtype)} cannot be traced", "use real numbers")
    if kind != "b" and x.kind != "b" and np.dtype(dtype).itemsize < 4:
        raise refusal(f"rounding or wrapping to {np.dtype(dtype)} cannot be traced", "use np.floor")
    if kind == x.kind:
        return x if not copy and np.dtype(dtype) == x.dtype else x.copy()
    if kind == "b":
        return _truth(x)
    if x.node.op == "literal":
        return emit("literal", [], (), kind, x.node.setting)
    return stop(np.trunc(x) if x.kind == "f" else x, kind)


def _softmax(x: Traced) -> Traced:
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return identity("softmax", stop(powers / np.sum(powers, axis=-1, keepdims=True)), x)


@library
def _log(x: Traced) -> Any:
    """Of a softmax or a sigmoid, it is taken from the logits, where nothing rounds to zero."""
    if x.node.op not in ("softmax", "sigmoid"):
        return apply("log", x)
    logits = Traced(x.node.args[-1])
    if x.node.op == "sigmoid":
        return -apply("softplus", -logits)
    shifted = logits - stop(logits.max(axis=-1, keepdims=True))
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


UFUNCS["log"] = _log


@derivative("softmax")
def _(error: Traced, y: Traced, value: Traced, x: Traced) -> Any:
    return [None, activations.softmax_backward(error, y)]


def _gated(x: Traced, gate: Traced, gate_slope: Traced) -> Traced:
    """x * gate. Its slope is worked out beside it, so that the way back reads only that."""
    return identity("sloped", stop(x * gate), x, gate + x * gate_slope)


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **{name: partial(apply, name) for name in ("relu", "sigmoid", "softplus")},
    "swish": lambda x: _gated(x, gate := _sigmoid(x), gate * (1 - gate)),
    "gelu": lambda x: _gated(x, apply("normal_cdf", x), activations.normal_density(x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.where(x > 0, 0, x))),
    "softmax": _softmax,
}


def _activated(x: Traced, name: str) -> Traced:
    """Any other is traced through its own formula."""
    with current().in_library():
        return _ACTIVATIONS.get(name, activations.ACTIVATIONS[name].forward)(x.astype(float))


FUNCTIONS["activation"] = _activated
