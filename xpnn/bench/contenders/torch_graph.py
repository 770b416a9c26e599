"""Eager PyTorch's kernels for a whole epoch, captured once and replayed as one CUDA graph."""

import torch

from xpnn.bench.contenders.torch_eager import EagerTrainer
from xpnn.bench.contenders.torch_layers import Style, styles
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Problem


class GraphTrainer(EagerTrainer):
    def __init__(self, problem: Problem, device: str, style: Style, permute_first: bool) -> None:
        super().__init__(problem, device, torch.get_num_threads(), style, permute_first)
        shape = self.workload.steps_per_epoch, self.workload.batch_size
        self.batches = torch.zeros(shape, dtype=torch.int64, device=device)
        self._warm_up()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            super().run_epoch(self.batches)

    def _warm_up(self) -> None:
        """A capture must follow a few steps on a side stream. They are undone."""
        state = [*self.tensors, *self.means, *self.mean_squares, *self.step_counts]
        before = [tensor.clone() for tensor in state]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            super().run_epoch(self.batches[:3])
        torch.cuda.synchronize()
        for tensor, saved in zip(state, before, strict=True):
            tensor.copy_(saved)

    def run_epoch(self, batches: torch.Tensor) -> None:
        self.batches.copy_(batches)
        self.graph.replay()


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return {
        f"{order_name}{style_name}": GraphTrainer(problem, device, style, permute_first)
        for order_name, permute_first in (("gather each step", False), ("permute first", True))
        for style_name, style in styles(problem.workload, device).items()
    }
