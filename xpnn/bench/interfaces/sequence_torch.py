"""PyTorch's side of the cases on sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from xpnn.layers.recurrent import REVERSE

_NAMES = {
    "input_weights": "weight_ih_l0",
    "hidden_weights": "weight_hh_l0",
    "bias": "bias_ih_l0",
    "hidden_bias": "bias_hh_l0",
}


@torch.no_grad()
def _modules(layers: Sequence[Any]) -> tuple[Any, Any, Any]:
    """With the weights of an embedding, a recurrent layer and a dense one."""
    embedding, recurrent, dense = layers
    table = nn.Embedding.from_pretrained(torch.tensor(embedding.weights), freeze=False)
    sizes, both = (recurrent.in_size, recurrent.hidden_size), recurrent.bidirectional
    cells = getattr(nn, type(recurrent).__name__)(*sizes, bidirectional=both)
    for tensor in cells.parameters():  # xpnn's LSTM has only one of the two biases
        tensor.zero_().requires_grad_(False)
    for name, parameter in recurrent.named_parameters().items():
        theirs = _NAMES[name.removeprefix(REVERSE)] + "_reverse" * name.startswith(REVERSE)
        getattr(cells, theirs).copy_(torch.tensor(parameter.value.T)).requires_grad_(True)
    head = nn.Linear(*dense.weights.shape)
    head.weight.copy_(torch.tensor(dense.weights.T))
    head.bias.copy_(torch.tensor(dense.bias))
    return table, cells, head


def trainer(
    layers: Sequence[Any], batches: Sequence[tuple[np.ndarray, np.ndarray]], rate: float
) -> Callable[[], float]:
    """Time is the first axis, as its kernels want, and padded sequences are packed beforehand."""
    table, cells, head = modules = _modules(layers)
    optimizer = torch.optim.Adam(nn.ModuleList(modules).parameters(), rate, fused=True)

    def prepared(x: np.ndarray) -> Any:
        tokens = torch.tensor(x.T).contiguous()
        if layers[0].padding is None:
            return tokens
        lengths = torch.tensor((x != layers[0].padding).sum(axis=1))
        return nn.utils.rnn.pack_padded_sequence(tokens, lengths, enforce_sorted=False)

    data = [(prepared(x), torch.tensor(y)) for x, y in batches]

    def epoch() -> float:
        total = 0.0
        for x, y in data:
            optimizer.zero_grad()
            _, last = cells(table(x) if torch.is_tensor(x) else x._replace(data=table(x.data)))
            last = last[0] if isinstance(last, tuple) else last
            loss = functional.cross_entropy(head(last.transpose(0, 1).flatten(1)), y)
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / len(data)

    return epoch


def writer(layers: Sequence[Any]) -> Callable[[], Callable[[int], int]]:
    """Starts a text, and gives the function from each token to the next. It calls the bare cell."""
    table, cells, head = (module.requires_grad_(False) for module in _modules(layers))
    is_lstm, weights = isinstance(cells, nn.LSTM), list(cells.parameters())
    cell: Any = torch.lstm_cell if is_lstm else torch.gru_cell
    rows, out_weights, out_bias = table.weight[:, None], head.weight, head.bias

    def start() -> Callable[[int], int]:
        zeros = torch.zeros(1, cells.hidden_size)
        state: Any = (zeros, zeros) if is_lstm else zeros

        def following(token: int) -> int:
            nonlocal state
            state = cell(rows[token], state, *weights)
            hidden = state[0] if is_lstm else state
            return int(functional.linear(hidden, out_weights, out_bias).argmax())

        return following

    return start
