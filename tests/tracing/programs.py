"""Seeded random programs, each written once for NumPy and once for PyTorch."""

import math

import numpy as np

import xpnn


class Program:
    """Its inputs are quarters, so that exact zeros and ties are common."""

    def __init__(self, seed, torch, length=6):
        self.torch, self.random = torch, np.random.default_rng(seed)
        self.x = self.quarters(self.shape(self.random.integers(1, 5)))
        self.steps, self.names, values = [], [], [self.x]
        while len(self.steps) < length:
            first = len(values) - 1 if self.random.random() < 0.7 else self.below(len(values))
            name = self.pick(list(OPERATIONS))
            with np.errstate(all="ignore"):
                pair = OPERATIONS[name](self, values[first])
            if pair is None:
                continue
            result = pair[0](values[first])
            if 0 < np.size(result) <= 400 and np.abs(result).max() < 1e3:
                self.steps.append((first, *pair))
                self.names.append(name)
                values.append(np.asarray(result))
        self.weights = [self.quarters(np.shape(value)) for value in values]

    def below(self, count):
        return int(self.random.integers(count))

    def pick(self, options):
        return options[self.below(len(options))]

    def shape(self, rank):
        return tuple(self.pick([1, 2, 3, 3, 5, 7, 9]) for _ in range(rank))

    def quarters(self, shape):
        return self.random.integers(-4, 5, shape) / 4

    def partner(self, a):
        """A shape that broadcasts with a's."""
        sizes = [self.pick([1, n]) if n > 1 else self.pick([1, 3]) for n in np.shape(a)]
        return tuple(sizes[self.below(len(sizes) + 1) :] if self.below(4) else [2, *sizes])

    def axes(self, a):
        chosen = tuple(axis for axis in range(a.ndim) if self.below(2))
        return chosen or tuple(range(a.ndim))

    def _run(self, x, side, constant):
        """Every value counts, weighted and squared, so that second derivatives are not zero."""
        values = [x]
        for first, *pair in self.steps:
            values.append(pair[side](values[first]))
        pairs = zip(values[1:], self.weights[1:], strict=True)
        return values[-1], sum((v * (v + 1) * constant(w)).sum() for v, w in pairs)

    def run(self, x):
        return self._run(x, 0, lambda w: w)

    def orders(self, x):
        """The output, the gradient, and the Hessian times a vector."""
        slope = xpnn.grad(lambda x: self.run(x)[1])
        return self.run(x)[0], slope(x), xpnn.grad(lambda x: slope(x) * self.weights[0])(x)

    def expected(self):
        torch = self.torch
        x = torch.tensor(self.x, requires_grad=True)
        total = self._run(x, 1, torch.tensor)[1] + 0 * (x * x).sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        (curve,) = torch.autograd.grad((slope * torch.tensor(self.weights[0])).sum(), x)
        return self.run(self.x)[0], slope.detach().numpy(), curve.numpy()


def _cut(a, shape):
    """Some of a's own values in that shape, so that both operands have gradients."""
    places = np.arange(math.prod(shape)).reshape(shape) * 3 % math.prod(a.shape)
    return lambda v: v.reshape(-1)[places]


def _unary(ours, theirs):
    return lambda p, a: (ours, lambda v: theirs(p.torch, v))


def _same(function):
    return lambda p, a: (function, function)


def _named(name, domain=lambda v: v):
    return _unary(lambda v: getattr(np, name)(domain(v)), lambda t, v: getattr(t, name)(domain(v)))


def _activation(name, theirs):
    return _unary(getattr(xpnn, name), lambda t, v: getattr(t.nn.functional, theirs)(v))


def _binary(ours, theirs=None):
    def make(p, a):
        shape, torch = p.partner(a), p.torch
        other, fixed, is_own = _cut(a, shape), p.quarters(shape), p.below(2)
        order = p.pick([1, -1])
        return (
            lambda v: ours(*[v, other(v) if is_own else fixed][::order]),
            lambda v: (theirs(torch) if theirs else ours)(
                *[v, other(v) if is_own else torch.tensor(fixed)][::order]
            ),
        )

    return make


def _reduction(name, theirs, **options):
    def make(p, a):
        if not a.ndim:
            return None
        axes, keeps = p.axes(a), bool(p.below(2))
        return (
            lambda v: getattr(v, name)(axis=axes, keepdims=keeps),
            lambda v: getattr(p.torch, theirs)(v, dim=axes, keepdim=keeps, **options),
        )

    return make


def _deviation(p, a):
    """Of values that are set apart, since near zero its slope is all rounding."""
    apart, pair = (
        np.sqrt(np.arange(a.size) + 2).reshape(a.shape),
        _reduction("std", "std", correction=0)(p, a),
    )
    return pair and (lambda v: pair[0](v + apart), lambda v: pair[1](v + p.torch.tensor(apart)))


def _on_axis(build):
    return lambda p, a: build(p, a, p.below(a.ndim), p.torch) if a.ndim else None


def _matmul(p, a):
    if not a.ndim:
        return None
    stack = p.partner(np.empty(a.shape[:-2])) if p.below(2) else ()
    other = _cut(a, (*stack, a.shape[-1], *p.shape(1 if stack else p.below(2))))
    return [lambda v: v @ other(v)] * 2


def _einsum(p, a):
    left = "abcdefgh"[: a.ndim]
    right = "".join(p.random.permutation([c for c in left + "xy" if p.below(2)] or ["x"]))
    sizes = dict(zip(left + "xy", (*a.shape, 2, 3), strict=True))
    out = "".join(p.random.permutation([c for c in sizes if c in left + right and p.below(3)]))
    other, text = _cut(a, tuple(sizes[c] for c in right)), f"{left},{right}->{out}"
    return lambda v: np.einsum(text, v, other(v)), lambda v: p.torch.einsum(text, v, other(v))


def _slices(p, a):
    key = []
    for size in a.shape:
        start = p.below(size)
        key += [None] * (p.below(5) == 0)
        key.append(p.pick([slice(None), slice(start, None), slice(None, None, 2), start - size]))
    key = (..., key[-1]) if key and p.below(4) == 0 else tuple(key)
    return [lambda v: v[key]] * 2


def _indices(p, a):
    shape = p.shape(p.below(2) + 1)
    key = [p.random.integers(-n, n, shape) if p.below(2) else slice(None) for n in a.shape]
    return [lambda v: v[tuple(key)]] * 2


def _transpose(p, a):
    order = tuple(p.random.permutation(a.ndim).tolist())
    return lambda v: v.transpose(order), lambda v: v.permute(order)


def _pad(p, a):
    widths = p.random.integers(0, 3, (a.ndim, 2))
    flat = widths[::-1].ravel().tolist()
    pair = (
        lambda v: np.pad(v, widths, constant_values=0.5),
        lambda v: p.torch.nn.functional.pad(v, flat, value=0.5),
    )
    return pair if a.ndim else None


def _take_along(p, a, axis, torch):
    places = p.random.integers(a.shape[axis], size=(*a.shape[:axis], 2, *a.shape[axis + 1 :]))
    return (
        lambda v: np.take_along_axis(v, places, axis),
        lambda v: torch.take_along_dim(v, torch.tensor(places), axis),
    )


def _take(p, a, axis, torch):
    places = p.random.integers(a.shape[axis], size=3)
    return lambda v: np.take(v, places, axis), lambda v: v.index_select(axis, torch.tensor(places))


def _positive(v):
    return v * v + 0.5


OPERATIONS = {
    **{name: _named(name) for name in ("exp", "expm1", "square", "abs", "sign", "sin", "cos")},
    **{name: _named(name, _positive) for name in ("log", "log1p", "sqrt")},
    "tanh": _named("tanh"),
    **{name: _activation(name, name) for name in ("relu", "leaky_relu", "sigmoid", "gelu")},
    "softplus": _activation("softplus", "softplus"),
    "swish": _activation("swish", "silu"),
    "elu": _unary(lambda v: xpnn.elu(v + 0.125), lambda t, v: t.nn.functional.elu(v + 0.125)),
    "softmax": lambda p, a: (xpnn.softmax, lambda v: v.softmax(-1)) if a.ndim else None,
    "negative": _same(lambda v: 0.5 - v),
    "cube": _same(lambda v: v**3),
    "root": _same(lambda v: _positive(v) ** -1.3),
    "add": _binary(lambda a, b: a + b),
    "subtract": _binary(lambda a, b: a - b),
    "multiply": _binary(lambda a, b: a * b),
    "divide": _binary(lambda a, b: a / _positive(b)),
    "power": _binary(lambda a, b: _positive(a) ** b),
    "compare": _binary(lambda a, b: a * ((a < b) | (a == 0.5)) - b * ~(a >= b) + a * (a != b)),
    **{
        name: _binary(getattr(np, name), lambda t, name=name: getattr(t, name))
        for name in ("maximum", "minimum", "logaddexp")
    },
    "where": _binary(
        lambda a, b: np.where(a > b, a, b * b), lambda t: lambda a, b: t.where(a > b, a, b * b)
    ),
    "clip": _unary(lambda v: np.clip(v, -0.5, 0.75), lambda t, v: v.clamp(-0.5, 0.75)),
    "sum": _reduction("sum", "sum"),
    "mean": _reduction("mean", "mean"),
    "var": _reduction("var", "var", correction=0),
    "std": _deviation,
    "max": _reduction("max", "amax"),
    "min": _reduction("min", "amin"),
    "matmul": _matmul,
    "einsum": _einsum,
    "slices": _slices,
    "indices": _indices,
    "transpose": _transpose,
    "pad": _pad,
    "reshape": lambda p, a: [lambda v: v.reshape(*a.shape[:1:-1], -1)] * 2,
    "squeeze": _unary(np.squeeze, lambda t, v: v.squeeze()),
    "broadcast_to": _unary(
        lambda v: np.broadcast_to(v, (2, *v.shape)), lambda t, v: v.expand(2, *v.shape)
    ),
    "tile": _unary(lambda v: np.tile(v, (2, 1, 2)), lambda t, v: v.tile((2, 1, 2))),
    "like": _unary(
        lambda v: np.ones_like(v) * v + np.zeros_like(v) + (v > 0).astype(float),
        lambda t, v: v + (v > 0).double(),
    ),
    "swapaxes": _on_axis(lambda p, a, axis, t: [lambda v: v.swapaxes(axis, -1)] * 2),
    "expand_dims": _on_axis(
        lambda p, a, axis, t: (lambda v: np.expand_dims(v, axis), lambda v: v.unsqueeze(axis))
    ),
    "concatenate": _on_axis(
        lambda p, a, axis, t: (
            lambda v: np.concatenate([v, v * v], axis),
            lambda v: t.cat([v, v * v], axis),
        )
    ),
    "stack": _on_axis(
        lambda p, a, axis, t: (lambda v: np.stack([v, -v], axis), lambda v: t.stack([v, -v], axis))
    ),
    "split": _on_axis(
        lambda p, a, axis, t: (
            (lambda v: np.split(v, [1], axis)[1], lambda v: v.tensor_split([1], axis)[1])
            if a.shape[axis] > 1
            else None
        )
    ),
    "flip": _on_axis(lambda p, a, axis, t: (lambda v: np.flip(v, axis), lambda v: v.flip(axis))),
    "repeat": _on_axis(
        lambda p, a, axis, t: (lambda v: v.repeat(2, axis), lambda v: v.repeat_interleave(2, axis))
    ),
    "cumsum": _on_axis(lambda p, a, axis, t: [lambda v: v.cumsum(axis)] * 2),
    "take": _on_axis(_take),
    "take_along_axis": _on_axis(_take_along),
}


class Runs(xpnn.BaseLayer):
    """Gives a program's three results for its one sample."""

    def __init__(self, program):
        self.orders, self.shape = program.orders, program.x.shape

    def forward(self, x):
        results = self.orders(x[0].reshape(self.shape))
        return tuple(np.broadcast_to(one, (len(x), *one.shape)) for one in results)


def assert_agrees(program, **options):
    net = xpnn.Network([Runs(program)], dtype="float64", **options)
    results = net.predict(program.x.reshape(1, -1))
    for result, expected in zip(results, program.expected(), strict=True):
        limit = 1e-9 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(result[0], expected, 0, limit, err_msg=str(program.names))
