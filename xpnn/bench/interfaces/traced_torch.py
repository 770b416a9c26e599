"""The traced models in PyTorch, with the whole step in one `torch.compile` graph.

It cannot compile a `backward` of a `backward`, but it can the nested transforms of `torch.func`.
"""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from xpnn.bench.contenders.torch_compiled import CompiledTrainer
from xpnn.bench.contenders.torch_layers import Style, _dense
from xpnn.bench.contenders.torch_trainer import ALL_THREADS
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.interfaces.traced_derivatives import ways
from xpnn.bench.interfaces.traced_models import Function, Library
from xpnn.bench.problem import Problem


class _ModelTrainer(CompiledTrainer):
    def __init__(self, problem: Problem, device: str, threads: int, way: Function) -> None:
        super().__init__(problem, device, threads, Style())
        self.model: Any = problem.workload
        derivatives = partial(way, torch.func, torch.eye(2))
        self.library = Library(
            torch, torch.relu, functional.softplus, torch.randn_like, derivatives
        )

    def loss(self, tensors: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.model.mean_loss(self.library, _dense, tensors, x, y)


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    torch.compiler.reset()  # or earlier models would count toward its limit on recompiling
    choices = {"one thread": 1} | ({"all threads": ALL_THREADS} if ALL_THREADS > 1 else {})
    return {
        f"{name}, {way_name}": _ModelTrainer(problem, device, threads, way)
        for name, threads in choices.items()
        for way_name, way in ways(problem.workload.name).items()
    }
