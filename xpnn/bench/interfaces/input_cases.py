"""An epoch from PyTorch's data sets and loaders, and from a large map, against PyTorch's loop."""

import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import xpnn
from xpnn.bench.interfaces import data
from xpnn.bench.interfaces.case import Case, Job

_WIDTHS, _BATCH_SIZE = (784, 100, 10), 64
_ROWS, _MAPPED_ROWS = 10_000, 120_000


def _ours(split: data.Split, x: Any, y: Any = None) -> Job:
    first, last = (xpnn.FCLayer(*pair) for pair in pairwise(_WIDTHS))
    net = xpnn.Network([first, xpnn.ActivationLayer("relu"), last], "cross_entropy", device="cpu")
    return Job(
        partial(net.fit, x, y, 1, _BATCH_SIZE, verbose=False),
        lambda: net.evaluate(split.x_test, split.y_test, metric="accuracy"),
    )


def _theirs(split: data.Split, batches: Callable[[], Iterable[Any]]) -> Job:
    import torch
    from torch import nn

    torch.set_flush_denormal(True)
    first, last = (nn.Linear(*pair) for pair in pairwise(_WIDTHS))
    model = nn.Sequential(nn.Flatten(), first, nn.ReLU(), last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch() -> None:
        for x, y in batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    def accuracy() -> float:
        chosen = model(torch.tensor(split.x_test)).argmax(1).numpy()
        return float(np.mean(chosen == split.y_test))

    return Job(epoch, accuracy)


def _digits(split: data.Split) -> Any:
    """torchvision's own class, given its arrays in place of files."""
    import torch
    from torchvision import datasets, transforms

    dataset = object.__new__(datasets.MNIST)
    dataset.data = torch.tensor(split.x[:_ROWS] * 255).round().byte().reshape(-1, 28, 28)
    dataset.targets = torch.tensor(split.y[:_ROWS]).long()
    dataset.transform, dataset.target_transform = transforms.ToTensor(), None
    return dataset


def _tensors(split: data.Split) -> Any:
    import torch

    x, y = torch.tensor(split.x[:_ROWS]), torch.tensor(split.y[:_ROWS]).long()
    return torch.utils.data.TensorDataset(x, y)


def _from_torch(
    is_peer: bool, folder: Path | None, make: Callable[[data.Split], Any], as_loader: bool
) -> Job:
    from torch.utils.data import DataLoader

    split = data.mnist(folder)
    loader = DataLoader(make(split), _BATCH_SIZE, shuffle=True)
    if is_peer:
        return _theirs(split, lambda: loader)
    return _ours(split, loader if as_loader else loader.dataset)


def _from_map(is_peer: bool, folder: Path | None) -> Job:
    """The file stays in the system's cache, so this times the handling and not the disk."""
    import torch

    split = data.mnist(folder)
    with tempfile.TemporaryFile() as file:
        x = np.memmap(file, np.float32, "w+", shape=(_MAPPED_ROWS, _WIDTHS[0]))
    rows = np.arange(_MAPPED_ROWS) % len(split.y)
    np.take(split.x, rows, axis=0, out=x, mode="clip")
    y = split.y[rows].astype(np.int64)

    def batches() -> Iterable[Any]:
        for some in np.random.default_rng().permutation(len(y)).reshape(-1, _BATCH_SIZE):
            yield torch.from_numpy(x[some]), torch.from_numpy(y[some])

    return _theirs(split, batches) if is_peer else _ours(split, x, y)


def _case(name: str, source: str, make: Callable[[data.Split], Any], as_loader: bool) -> Case:
    prepare = partial(_from_torch, make=make, as_loader=as_loader)
    return Case(name, f"an epoch of 10,000 digits from {source}", "torch", prepare)


CASES = [
    _case("input-loader", "a DataLoader of tensors", _tensors, as_loader=True),
    _case("input-vision-loader", "a DataLoader of torchvision's MNIST", _digits, as_loader=True),
    _case("input-vision", "torchvision's MNIST itself", _digits, as_loader=False),
    Case("input-memmap", "a shuffled epoch from a map of 376 MB", "torch", _from_map),
]
