"""PyTorch with the whole step in one `torch.compile` graph: gather, gradient and update."""

import torch

from xpnn.bench.contenders.torch_layers import Style, styles
from xpnn.bench.contenders.torch_trainer import TorchTrainer, thread_choices
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Problem
from xpnn.bench.workloads import ADAM_BETAS, ADAM_EPSILON, MOMENTUM, RMSPROP_DECAY, WEIGHT_DECAY


class CompiledTrainer(TorchTrainer):
    def __init__(self, problem: Problem, device: str, threads: int, style: Style) -> None:
        super().__init__(problem, device, threads, style)
        self.steps_taken = torch.zeros((), dtype=torch.float64, device=device)
        self.state = *self.tensors, *self.means, *self.mean_squares, self.steps_taken
        mode = None
        if self.x.is_cuda:
            mode = "reduce-overhead"
            # Else it copies these into its CUDA graph, or gives up on a step that changes them.
            for tensor in (self.x, self.y, *self.state):
                torch._dynamo.mark_static_address(tensor)
        self.step = torch.compile(self._step, fullgraph=True, dynamic=False, mode=mode)

    def compile(self) -> None:
        before = [tensor.clone() for tensor in self.state]
        self.apply_settings()
        self.run_epoch(
            torch.as_tensor(next(self.problem.epoch_batches())[:1], device=self.x.device)
        )
        for tensor, saved in zip(self.state, before, strict=True):
            tensor.copy_(saved)

    def run_epoch(self, batches: torch.Tensor) -> None:
        for rows in batches:
            self.step(rows)

    def _step(self, rows: torch.Tensor) -> None:
        gradients = torch.func.grad(self.loss)(self.tensors, self.x[rows], self.y[rows])
        if self.workload.optimizer in ("adam", "adamw"):
            self.steps_taken.add_(1)
        for own in zip(self.tensors, gradients, self.means, self.mean_squares, strict=True):
            self._update(*own)

    def _update(
        self,
        tensor: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        mean_square: torch.Tensor,
    ) -> None:
        """`torch.optim` reads `.grad`, which would split the graph, so each rule is spelt out."""
        rule, rate = self.workload.optimizer, self.workload.learning_rate
        if rule == "sgd":
            tensor.sub_(gradient, alpha=rate)
        elif rule == "momentum":
            tensor.sub_(mean.mul_(MOMENTUM).add_(gradient), alpha=rate)
        elif rule == "rmsprop":
            mean_square.lerp_(gradient * gradient, 1 - RMSPROP_DECAY)
            tensor.sub_(gradient / (mean_square.sqrt() + ADAM_EPSILON), alpha=rate)
        else:
            beta1, beta2 = ADAM_BETAS
            step_size = rate / (1 - beta1**self.steps_taken)
            root_scale = (1 - beta2**self.steps_taken).rsqrt()
            mean.lerp_(gradient, 1 - beta1)
            mean_square.lerp_(gradient * gradient, 1 - beta2)
            if rule == "adamw":
                tensor.mul_(1 - rate * WEIGHT_DECAY)
            tensor.sub_(step_size * mean / (mean_square.sqrt() * root_scale + ADAM_EPSILON))


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    torch.compiler.reset()  # or earlier problems would count toward its limit on recompiling
    label = "whole step" if device == "cpu" else "reduce-overhead"
    return {
        f"{label}, {name}{style_name}": CompiledTrainer(problem, device, threads, style)
        for name, threads in thread_choices(problem, device).items()
        for style_name, style in styles(problem.workload, device).items()
    }
