"""What eager and compiled PyTorch share: the tensors, the loss and the choice of threads."""

from abc import abstractmethod

import torch
from torch.nn import functional

from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem

# Above this much arithmetic a step, a single thread is not worth trying.
SMALL_STEP_FLOPS = 20 * 10**6


class TorchTrainer(Trainer):
    """Holds bare tensors, since calling `nn.Module`s costs microseconds a layer."""

    def __init__(self, problem: Problem, device: str, threads: int) -> None:
        super().__init__(problem)
        self.workload = problem.workload
        self.threads = threads
        self.x = torch.tensor(problem.x, device=device)
        self.y = torch.tensor(problem.y, device=device)
        # Weights and biases by turns; `nn.Linear`'s transposed layout is no faster.
        self.tensors = [
            torch.tensor(array, device=device)
            for pair in problem.initial_parameters
            for array in pair
        ]
        self.means = [torch.zeros_like(tensor) for tensor in self.tensors]
        self.mean_squares = [torch.zeros_like(tensor) for tensor in self.tensors]
        self.activation = getattr(torch, self.workload.activation)
        self.criterion = (
            functional.mse_loss if self.workload.loss == "mse" else functional.cross_entropy
        )
        self.epoch_batches = problem.epoch_batches()
        torch.set_flush_denormal(True)
        if self.x.is_cuda:
            torch.cuda.set_device(self.x.device)
            is_full = self.workload.precision == "full"
            torch.set_float32_matmul_precision("highest" if is_full else "high")

    @abstractmethod
    def run_epoch(self, batches: torch.Tensor) -> None:
        """Take a step for each row of row numbers."""

    def train(self, epochs: int) -> None:
        torch.set_num_threads(self.threads)
        for _ in range(epochs):
            self.run_epoch(torch.as_tensor(next(self.epoch_batches), device=self.x.device))
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def parameters(self) -> Parameters:
        arrays = [tensor.numpy(force=True) for tensor in self.tensors]
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def loss(self, tensors: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for layer in range(len(tensors) // 2):
            x = torch.addmm(tensors[2 * layer + 1], x, tensors[2 * layer])
            if self.workload.is_activated(layer):
                x = self.activation(x)
        return self.criterion(x, y)


def thread_choices(problem: Problem, device: str) -> dict[str, int]:
    choices = {"all threads": torch.get_num_threads()}
    is_small = problem.workload.flops_per_step < SMALL_STEP_FLOPS
    if device == "cpu" and choices["all threads"] > 1 and is_small:
        choices["one thread"] = 1
    return choices
