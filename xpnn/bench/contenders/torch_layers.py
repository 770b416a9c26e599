"""The layers in PyTorch, as the functions that its modules call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xpnn.bench import layers
from xpnn.bench.workloads import Workload


@dataclass(frozen=True)
class Style:
    """Choices that change the speed and not the network."""

    channels_last: bool = False
    fused_attention: bool = True
    autocast: bool = False


def styles(workload: Workload, device: str) -> dict[str, Style]:
    """By the words that each adds to a variant's name."""
    found = {"": Style()}
    if workload.has(layers.Conv):
        found = {", channels last": Style(channels_last=True), ", channels first": Style()}
    if workload.has(layers.Attention):
        found = {", fused attention": Style(), ", plain attention": Style(fused_attention=False)}
    if workload.precision != "bfloat16":
        return found
    cast = {
        f"{name}, autocast": Style(style.channels_last, style.fused_attention, autocast=True)
        for name, style in found.items()
    }
    if device != "cpu":  # where no setting makes float32 products use bfloat16
        return cast
    return cast | {f"{name}, bfloat16 products": style for name, style in found.items()}


def swap_layout(layer: layers.Layer, arrays: Iterable[np.ndarray]) -> tuple[np.ndarray, ...]:
    """To or from PyTorch's. `nn.Linear`'s transposed layout is no faster, so only an LSTM's."""
    return tuple(array.T.copy() if isinstance(layer, layers.Lstm) else array for array in arrays)


def function_of(style: Style, layer: layers.Layer) -> Callable[..., Tensor]:
    match layer:
        case layers.Dense():
            return _dense
        case layers.Activation(name):
            is_bare = name in ("relu", "tanh", "sigmoid")
            return getattr(torch if is_bare else functional, "silu" if name == "swish" else name)
        case layers.Conv(inputs, kernel=1, stride=stride, padding=0) if inputs < 16 and stride > 1:
            # With channels last, oneDNN's own strided form can hang, crash or give a wrong
            # gradient when the channels do not fill a vector.
            return lambda x, *own: functional.conv2d(x[:, :, ::stride, ::stride], *own)
        case layers.Conv(stride=stride, padding=padding):
            return lambda x, *own: functional.conv2d(x, *own, stride=stride, padding=padding)
        case layers.MaxPool(size):
            return lambda x: functional.max_pool2d(x, size)
        case layers.GlobalAvgPool():
            return lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1)
        case layers.Flatten():
            return lambda x: x.flatten(1)
        case layers.BatchNorm():
            return lambda x, gain, bias: functional.batch_norm(x, None, None, gain, bias, True)
        case layers.LayerNorm(size):
            return lambda x, *own: functional.layer_norm(x, (size,), *own)
        case layers.Embedding():
            return functional.embedding
        case layers.Scale():
            return torch.mul
        case layers.Positions():
            return torch.add
        case layers.Attention(_, heads):
            return partial(_attend, heads, style.fused_attention)
        case layers.Lstm():
            return _lstm
    raise TypeError(f"unknown layer {layer}")


def _dense(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    if x.ndim == 2:
        return torch.addmm(bias, x, weights)
    return torch.addmm(bias, x.flatten(0, 1), weights).unflatten(0, x.shape[:2])


def _attend(heads: int, is_fused: bool, x: Tensor, *own: Tensor) -> Tensor:
    count, length, width = x.shape
    parts = _dense(x, *own[:2]).split(width, dim=2)
    q, k, v = [part.view(count, length, heads, -1).transpose(1, 2) for part in parts]
    if is_fused:
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        mask = q.new_full((length, length), -torch.inf).triu(1)
        scale = (width // heads) ** -0.5
        scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
        mixed = scores.softmax(-1).unflatten(0, (count, heads)) @ v
    return _dense(mixed.transpose(1, 2).reshape(x.shape), *own[2:])


def _lstm(x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor) -> Tensor:
    """`nn.LSTM`'s own call, which runs in oneDNN or cuDNN. Its second bias stays zero."""
    start = x.new_zeros(1, x.shape[0], recurrent.shape[1])
    own = [weights, recurrent, bias, torch.zeros_like(bias)]
    return torch.lstm(x, (start, start), own, True, 1, 0.0, True, False, True)[0]
