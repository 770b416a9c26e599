"""Attention alone: to a long sequence's own steps, and to another sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import xpnn
from xpnn.bench.interfaces.case import Case, Job

_WIDTH, _HEADS, _RATE = 64, 4, 0.01

Batch = dict[str, Any]


class _Attend(xpnn.BaseLayer):
    def __init__(self, causal: bool) -> None:
        self.attention = xpnn.MultiHeadAttention(_WIDTH, _HEADS, causal)

    def forward(self, x: Any, context: Any = None) -> Any:
        return self.attention(x, context)


def _fused_in_torch(layer: xpnn.MultiHeadAttention, trains: bool) -> Callable[[Batch], float]:
    import torch
    from torch.nn import functional

    arrays = [torch.tensor(own.value) for own in layer.named_parameters().values()]
    weights, bias, out_weights, out_bias = (array.requires_grad_(trains) for array in arrays)
    optimizer = torch.optim.SGD(arrays, _RATE, fused=True)

    def run(batch: Batch) -> float:
        x, context = (torch.from_numpy(batch.get(name, batch["x"])) for name in ("x", "context"))
        parts = (x, slice(_WIDTH)), (context, slice(_WIDTH, None))
        queries, pairs = (functional.linear(one, weights[:, at].T, bias[at]) for one, at in parts)
        stacks = (one.unflatten(2, (_HEADS, -1)) for one in (queries, *pairs.chunk(2, dim=2)))
        q, k, v = (stack.transpose(1, 2) for stack in stacks)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=layer.causal)
        y = functional.linear(mixed.transpose(1, 2).flatten(2), out_weights.T, out_bias)
        loss = functional.mse_loss(y, x)
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return run


def _job(
    is_peer: bool,
    folder: Path | None,
    count: int,
    lengths: Sequence[int],
    context: int = 0,
    trains: bool = True,
) -> Job:
    """It is causal unless there is a context of so many steps. The target is the input."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    other = {"context": normal((count, context, _WIDTH))} if context else {}
    batches = [{"x": normal((count, length, _WIDTH)), **other} for length in lengths]
    net = xpnn.Network([layer := _Attend(not context)], "mse", seed=0, device="cpu")
    optimizer, losses = xpnn.SGD(_RATE), list[float]()

    def ours(batch: Batch) -> float:
        return net.step(batch, batch["x"], optimizer) if trains else net.evaluate(batch, batch["x"])

    run = _fused_in_torch(layer.attention, trains) if is_peer else ours
    return Job(lambda: losses.extend(map(run, batches)), lambda: losses[-1])


def _case(name: str, description: str, **settings: Any) -> Case:
    return Case(f"attention-{name}", description, "torch", partial(_job, **settings))


CASES = [
    _case("lengths", "five lengths", count=1, lengths=range(4000, 3995, -1), trains=False),
    _case("long", "training on three lengths near 6,000", count=1, lengths=range(6000, 5997, -1)),
    _case("cross", "training on a context", count=32, lengths=[64] * 10, context=96),
]
