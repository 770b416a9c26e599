"""What eager and compiled PyTorch share: the tensors, the loss and the choice of threads."""

from abc import abstractmethod
from functools import partial

import torch
from torch.nn import functional

from xpnn.bench import layers
from xpnn.bench.contenders.torch_layers import Style, function_of, swap_layout
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem

# Read once, since a trainer changes it.
ALL_THREADS = torch.get_num_threads()


class TorchTrainer(Trainer):
    """Holds bare tensors, since calling `nn.Module`s costs microseconds a layer."""

    def __init__(self, problem: Problem, device: str, threads: int, style: Style) -> None:
        super().__init__(problem)
        self.workload = problem.workload
        self.threads = threads
        self.x = torch.tensor(problem.x, device=device)
        self.y = torch.tensor(problem.y, device=device)
        self.style = style
        self.owners = layers.owners(self.workload.architecture.layers)
        self.tensors = [
            torch.tensor(array, device=device)
            for layer, own in zip(self.owners, problem.initial_parameters, strict=True)
            for array in swap_layout(layer, own)
        ]
        if style.channels_last:
            self.x, *self.tensors = (
                tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
                for tensor in (self.x, *self.tensors)
            )
        self.means = [torch.zeros_like(tensor) for tensor in self.tensors]
        self.mean_squares = [torch.zeros_like(tensor) for tensor in self.tensors]
        self.forward = layers.chain(self.workload.architecture.layers, partial(function_of, style))
        self.criterion = (
            functional.mse_loss if self.workload.loss == "mse" else functional.cross_entropy
        )
        self.epoch_batches = problem.epoch_batches()
        torch.set_flush_denormal(True)
        if self.x.is_cuda:
            torch.cuda.set_device(self.x.device)
            is_full = self.workload.precision == "full"
            torch.set_float32_matmul_precision("highest" if is_full else "high")
            torch.backends.cudnn.allow_tf32 = not is_full
            torch.backends.cudnn.benchmark = True  # it tries each algorithm during the warm-up

    @abstractmethod
    def run_epoch(self, batches: torch.Tensor) -> None:
        """Take a step for each row of row numbers."""

    def apply_settings(self) -> None:
        """They are the whole process's, and each variant has its own."""
        torch.set_num_threads(self.threads)
        rounds_products = self.workload.precision == "bfloat16" and not self.style.autocast
        onednn = torch.backends.mkldnn
        for kind in (onednn.matmul, onednn.conv, onednn.rnn):
            kind.fp32_precision = "bf16" if rounds_products else "none"

    def train(self, epochs: int) -> None:
        self.apply_settings()
        for _ in range(epochs):
            self.run_epoch(torch.as_tensor(next(self.epoch_batches), device=self.x.device))
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def parameters(self) -> Parameters:
        groups = self.problem.grouped(tensor.numpy(force=True) for tensor in self.tensors)
        return list(map(swap_layout, self.owners, groups))

    def loss(self, tensors: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.style.autocast:
            with torch.autocast(x.device.type, torch.bfloat16):
                output = self.forward(tensors, x).float()
        else:
            output = self.forward(tensors, x)
        if output.ndim == 3:
            output, y = output.flatten(0, 1), y.flatten()
        return self.criterion(output, y)


def thread_choices(problem: Problem, device: str) -> dict[str, int]:
    choices = {"all threads": ALL_THREADS}
    if device == "cpu" and ALL_THREADS > 1 and problem.workload.is_small:
        choices["one thread"] = 1
    return choices
