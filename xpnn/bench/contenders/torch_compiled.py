"""PyTorch with the whole step in one `torch.compile` graph: gather, gradient and update."""

import torch

from xpnn.bench.contenders.torch_trainer import TorchTrainer, thread_choices
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Problem
from xpnn.bench.workloads import ADAM_BETAS, ADAM_EPSILON


class CompiledTrainer(TorchTrainer):
    def __init__(self, problem: Problem, device: str, threads: int) -> None:
        super().__init__(problem, device, threads)
        self.steps_taken = torch.zeros((), dtype=torch.float64, device=device)
        mode = None
        if self.x.is_cuda:
            mode = "reduce-overhead"
            # Else it copies these into its CUDA graph, or gives up on a step that changes them.
            state = *self.tensors, *self.means, *self.mean_squares, self.steps_taken
            for tensor in (self.x, self.y, *state):
                torch._dynamo.mark_static_address(tensor)
        self.step = torch.compile(self._step, fullgraph=True, dynamic=False, mode=mode)

    def run_epoch(self, batches: torch.Tensor) -> None:
        for rows in batches:
            self.step(rows)

    def _step(self, rows: torch.Tensor) -> None:
        gradients = torch.func.grad(self.loss)(self.tensors, self.x[rows], self.y[rows])
        rate = self.workload.learning_rate
        if self.workload.optimizer == "sgd":
            for tensor, gradient in zip(self.tensors, gradients, strict=True):
                tensor.sub_(gradient, alpha=rate)
            return

        # `torch.optim` reads `.grad`, which would split the graph, so Adam is written out.
        beta1, beta2 = ADAM_BETAS
        self.steps_taken.add_(1)
        step_size = rate / (1 - beta1**self.steps_taken)
        root_scale = (1 - beta2**self.steps_taken).rsqrt()
        for tensor, gradient, mean, mean_square in zip(
            self.tensors, gradients, self.means, self.mean_squares, strict=True
        ):
            mean.lerp_(gradient, 1 - beta1)
            mean_square.lerp_(gradient * gradient, 1 - beta2)
            tensor.sub_(step_size * mean / (mean_square.sqrt() * root_scale + ADAM_EPSILON))


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    label = "whole step" if device == "cpu" else "reduce-overhead"
    return {
        f"{label}, {name}": CompiledTrainer(problem, device, threads)
        for name, threads in thread_choices(problem, device).items()
    }
