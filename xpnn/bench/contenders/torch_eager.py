"""Eager PyTorch, with the fused optimizer called as a function to skip its bookkeeping."""

import torch
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from xpnn.bench.contenders.torch_layers import Style, styles
from xpnn.bench.contenders.torch_trainer import TorchTrainer, thread_choices
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Problem
from xpnn.bench.workloads import ADAM_BETAS, ADAM_EPSILON, MOMENTUM, RMSPROP_DECAY, WEIGHT_DECAY


class EagerTrainer(TorchTrainer):
    def __init__(
        self, problem: Problem, device: str, threads: int, style: Style, permute_first: bool
    ) -> None:
        super().__init__(problem, device, threads, style)
        self.permute_first = permute_first
        self.step_counts = [torch.zeros((), device=device) for _ in self.tensors]
        # Autograd follows these aliases, so updating `tensors` needs no `no_grad` block.
        self.leaves = [tensor.detach().requires_grad_() for tensor in self.tensors]

    def run_epoch(self, batches: torch.Tensor) -> None:
        if self.permute_first:
            for x, y in zip(self.x[batches], self.y[batches], strict=True):
                self.step(x, y)
        else:
            for rows in batches:
                self.step(self.x.index_select(0, rows), self.y.index_select(0, rows))

    def step(self, x: torch.Tensor, y: torch.Tensor) -> None:
        gradients = list(torch.autograd.grad(self.loss(self.leaves, x, y), self.leaves))
        rule, rate = self.workload.optimizer, self.workload.learning_rate
        if rule == "sgd":
            torch._foreach_add_(self.tensors, gradients, alpha=-rate)
        elif rule == "momentum":
            sgd(
                self.tensors,
                gradients,
                self.means,
                fused=True,
                lr=rate,
                momentum=MOMENTUM,
                weight_decay=0,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        elif rule == "rmsprop":  # which has no fused form
            rmsprop(
                self.tensors,
                gradients,
                self.mean_squares,
                [],
                [],
                self.step_counts,
                foreach=True,
                capturable=x.is_cuda,
                lr=rate,
                alpha=RMSPROP_DECAY,
                eps=ADAM_EPSILON,
                weight_decay=0,
                momentum=0,
                centered=False,
            )
        else:
            self._adam(gradients, WEIGHT_DECAY if rule == "adamw" else 0)

    def _adam(self, gradients: list[torch.Tensor], weight_decay: float) -> None:
        adam(
            self.tensors,
            gradients,
            self.means,
            self.mean_squares,
            max_exp_avg_sqs=[],
            state_steps=self.step_counts,
            fused=True,
            capturable=self.x.is_cuda,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=self.workload.learning_rate,
            weight_decay=weight_decay,
            decoupled_weight_decay=weight_decay > 0,
            eps=ADAM_EPSILON,
            maximize=False,
        )


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    orders = {"gather each step": False, "permute first": True}
    if not problem.workload.is_dense:  # where gathering is too small a part of a step to matter
        del orders["gather each step"]
    return {
        f"{threads_name}, {order_name}{style_name}": EagerTrainer(
            problem, device, threads, style, permute_first
        )
        for threads_name, threads in thread_choices(problem, device).items()
        for order_name, permute_first in orders.items()
        for style_name, style in styles(problem.workload, device).items()
    }
