"""Eager PyTorch, with the fused optimizer called as a function to skip its bookkeeping."""

import torch
from torch.optim.adam import adam

from xpnn.bench.contenders.torch_trainer import TorchTrainer, thread_choices
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Problem
from xpnn.bench.workloads import ADAM_BETAS, ADAM_EPSILON


class EagerTrainer(TorchTrainer):
    def __init__(self, problem: Problem, device: str, threads: int, permute_first: bool) -> None:
        super().__init__(problem, device, threads)
        self.permute_first = permute_first
        self.step_counts = [torch.zeros((), device=device) for _ in self.tensors]
        # Autograd follows these aliases, so updating `tensors` needs no `no_grad` block.
        self.leaves = [tensor.detach().requires_grad_() for tensor in self.tensors]

    def run_epoch(self, batches: torch.Tensor) -> None:
        if self.permute_first:
            for x, y in zip(self.x[batches], self.y[batches], strict=True):
                self._step(x, y)
        else:
            for rows in batches:
                self._step(self.x.index_select(0, rows), self.y.index_select(0, rows))

    def _step(self, x: torch.Tensor, y: torch.Tensor) -> None:
        gradients = list(torch.autograd.grad(self.loss(self.leaves, x, y), self.leaves))
        if self.workload.optimizer == "sgd":
            torch._foreach_add_(self.tensors, gradients, alpha=-self.workload.learning_rate)
            return
        adam(
            self.tensors,
            gradients,
            self.means,
            self.mean_squares,
            max_exp_avg_sqs=[],
            state_steps=self.step_counts,
            fused=True,
            capturable=x.is_cuda,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=self.workload.learning_rate,
            weight_decay=0,
            eps=ADAM_EPSILON,
            maximize=False,
        )


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return {
        f"{threads_name}, {order_name}": EagerTrainer(problem, device, threads, permute_first)
        for threads_name, threads in thread_choices(problem, device).items()
        for order_name, permute_first in (("gather each step", False), ("permute first", True))
    }
