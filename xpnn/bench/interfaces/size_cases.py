"""Jobs with one very large size: a million ids, a million sparse columns, a thousand layers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import xpnn
from xpnn.bench.interfaces import data, mlp_cases
from xpnn.bench.interfaces.case import Case, Job

_WIDTH, _HIDDEN, _STEPS, _RATE = 32, 64, 200, 0.01
_BATCHES = {"ids": (64, 10), "towers": (256, 2)}
"""The samples of a batch, and the ids of a sample."""
_COLUMNS, _UNITS, _LAYERS = 1_000_000, 16, 1000


class _Towers(xpnn.BaseLayer):
    def __init__(self, count: int) -> None:
        self.users, self.items = (xpnn.Embedding(count, _WIDTH, sparse=True) for _ in range(2))

    def forward(self, x: Any) -> Any:
        return (self.users(x[:, 0]) * self.items(x[:, 1])).mean(-1)


def _with_ids(model: str, count: int) -> xpnn.Network:
    if model == "towers":
        return xpnn.Network([_Towers(count)], "mse", device="cpu", seed=0)
    first = xpnn.Embedding(count, _WIDTH, sparse=True), xpnn.Flatten()
    hidden = xpnn.FCLayer(_BATCHES[model][1] * _WIDTH, _HIDDEN), xpnn.ActivationLayer("relu")
    return xpnn.Network([*first, *hidden, xpnn.FCLayer(_HIDDEN, 1)], "mse", device="cpu", seed=0)


def _twin_step(net: xpnn.Network, model: str) -> Callable[[np.ndarray, np.ndarray], float]:
    """In PyTorch, from the same weights. It cannot compile sparse gradients."""
    import torch
    from torch.nn import functional

    start = (parameter.value for parameter in net._current_runner().model.parameters)
    first, *others = weights = [torch.tensor(array, requires_grad=True) for array in start]
    rows = partial(functional.embedding, sparse=True)
    optimizers: list[Any] = [
        torch.optim.SparseAdam(weights if model == "towers" else [first], _RATE)
    ]
    if model != "towers":
        optimizers.append(torch.optim.Adam(others, _RATE, fused=True))

    def step(x: np.ndarray, y: np.ndarray) -> float:
        ids = torch.from_numpy(x)
        if model == "towers":
            output = (rows(ids[:, 0], first) * rows(ids[:, 1], others[0])).mean(-1, keepdim=True)
        else:
            hidden = torch.addmm(others[1], rows(ids, first).flatten(1), others[0]).relu()
            output = torch.addmm(others[3], hidden, others[2])
        loss = functional.mse_loss(output, torch.from_numpy(y))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def _ids(is_peer: bool, folder: Path | None, model: str, count: int, by_steps: bool) -> Job:
    """Ids are drawn evenly, so that in the large table few rows are in cache."""
    (batch, length), random = _BATCHES[model], np.random.default_rng(0)
    x = random.integers(count, size=(_STEPS * batch, length))
    y = (x[:, :1] % 2).astype(np.float32)
    net, adam, losses = _with_ids(model, count), xpnn.Adam(_RATE), []
    step = _twin_step(net, model) if is_peer else partial(net.step, optimizer=adam)
    batches = list(zip(np.split(x, _STEPS), np.split(y, _STEPS), strict=True))

    def call() -> None:
        if is_peer or by_steps:
            losses.append(sum(step(*pair) for pair in batches) / _STEPS)
        else:
            losses.extend(
                net.fit(x, y, 1, batch, optimizer=adam, shuffle=False, verbose=False).loss
            )

    return Job(call, lambda: losses[-1])


def hashed_text(folder: Path | None) -> data.Split:
    """The synthetic text, with its words spread over a million columns as hashing would."""
    places = np.random.default_rng(0).permutation(_COLUMNS).astype(np.int32)

    def spread(x: Any) -> Any:
        parts = x.data.astype(np.float32), places[x.indices], x.indptr
        return sparse.csr_matrix(parts, (x.shape[0], _COLUMNS)).sorted_indices()

    return data.text(folder).converted(spread)


def _wide_mlp(is_peer: bool, folder: Path | None, predicts: bool) -> Job:
    split = hashed_text(folder)
    mlp = mlp_cases._estimator(is_peer, split, 1 if predicts else 3, hidden_layer_sizes=(_UNITS,))
    fit = partial(mlp.fit, split.x, split.y)
    if predicts:
        return mlp_cases._job(fit(), split, partial(mlp.predict, split.x_test), 20)
    return mlp_cases._job(mlp, split, fit)


def _wide_product(is_peer: bool, folder: Path | None) -> Job:
    x, layer = hashed_text(folder).x, xpnn.FCLayer(_COLUMNS, _UNITS)
    net = xpnn.Network([layer], device="cpu", seed=0)
    weights, bias = layer.weights, layer.bias
    call: Any = (lambda: x @ weights + bias) if is_peer else partial(net.predict, x)
    return Job(call, lambda: float(np.abs(call()).sum()), 20)


class _Shift(xpnn.BaseLayer):
    def __init__(self) -> None:
        self.dense = xpnn.FCLayer(_UNITS, _UNITS).scale_weights(1e-3)

    def forward(self, x: Any) -> Any:
        return x + self.dense(x)


def _deep(is_peer: bool, folder: Path | None) -> Job:
    x, losses = np.random.default_rng(0).normal(size=(32, _UNITS)).astype(np.float32), list[float]()

    def ours() -> None:
        net = xpnn.Network(loss="mse", device="cpu", seed=0)
        for _ in range(_LAYERS):
            net.add_layer(_Shift())
        losses.extend(net.step(x, 0 * x) for _ in range(_STEPS // 2))

    def theirs() -> None:
        import torch

        layers = torch.nn.ModuleList(torch.nn.Linear(_UNITS, _UNITS) for _ in range(_LAYERS))
        for layer in layers.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.normal_(layer.weight, std=1e-3 * (2 / _UNITS) ** 0.5)
                torch.nn.init.zeros_(layer.bias)
        adam = torch.optim.Adam(layers.parameters(), fused=True)
        for _ in range(_STEPS // 2):
            output = torch.from_numpy(x)
            for dense in layers:
                output = output + dense(output)
            (loss := output.square().mean()).backward()
            adam.step()
            adam.zero_grad()
            losses.append(loss.item())

    return Job(theirs if is_peer else ours, lambda: losses[-1])


CASES = [
    *(
        Case(
            f"{model}-{way}-{name}",
            f"{_STEPS} steps with sparse=True",
            "torch",
            partial(_ids, model=model, count=count, by_steps=way == "step"),
        )
        for model in _BATCHES
        for way in ("fit", "step")
        for name, count in (("thousand", 1000), ("million", 1_000_000))
    ),
    Case(
        "hashed-fit", "10**6 columns, 3 epochs", "scikit-learn", partial(_wide_mlp, predicts=False)
    ),
    Case("hashed-predict", "the test rows", "scikit-learn", partial(_wide_mlp, predicts=True)),
    Case("hashed-product", "Network.predict, and x @ weights", "scipy", _wide_product),
    Case("thousand-layers", f"add_layer, then {_STEPS // 2} steps", "torch", _deep),
]
