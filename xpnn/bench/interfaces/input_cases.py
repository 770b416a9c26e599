"""An epoch from PyTorch's data sets and loaders, and from a large map, against PyTorch's loop."""

import math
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
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import Workload
from xpnn.data.mapped import BLOCK_BYTES, WINDOW_BLOCKS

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
    """The main benchmark's step, which spares PyTorch its modules and its optimizer's checks."""
    import torch

    from xpnn.bench.contenders.torch_eager import variants

    trainer: Any
    trainer, *_ = variants(make_problem(Workload("digits", _WIDTHS, _BATCH_SIZE)), "cpu").values()

    def epoch() -> None:
        for x, y in batches():
            trainer.step(x.flatten(1), y)

    def accuracy() -> float:
        chosen = trainer.forward(trainer.tensors, torch.tensor(split.x_test)).argmax(1).numpy()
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


def _shuffled_by_blocks(rows: int, row_bytes: int, random: np.random.Generator) -> np.ndarray:
    """As xpnn orders a large map: blocks at random, then the rows within each window of them."""
    size = BLOCK_BYTES // row_bytes
    order = (random.permutation(np.arange(0, rows, size))[:, None] + np.arange(size)).ravel()
    windows = np.array_split(order[order < rows], math.ceil(rows / size / WINDOW_BLOCKS))
    return np.concatenate([random.permutation(window) for window in windows])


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
        order = _shuffled_by_blocks(len(y), x[0].nbytes, np.random.default_rng())
        inputs, targets = torch.from_numpy(x), torch.from_numpy(y)
        for some in torch.from_numpy(order).split(_BATCH_SIZE):
            yield inputs.index_select(0, some), targets.index_select(0, some)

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
