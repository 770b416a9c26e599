"""The networks that the benchmark trains, and for how long."""

from dataclasses import dataclass, replace
from itertools import pairwise

ACTIVATIONS = ("relu", "tanh", "sigmoid")
LOSSES = ("cross_entropy", "mse")
LEARNING_RATES = {"adam": 1e-3, "sgd": 1e-2}
DTYPES = ("float32", "float64")
PRECISIONS = ("full", "tf32")

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class Workload:
    """A stack of dense layers and its training schedule."""

    name: str
    widths: tuple[int, ...]
    batch_size: int
    steps_per_epoch: int = 1
    epochs_per_round: int = 3
    activation: str = "relu"
    activate_output: bool = False
    loss: str = "cross_entropy"
    optimizer: str = "adam"
    dtype: str = "float32"
    precision: str = "full"
    """Of the matrix products on a GPU."""
    shuffle: bool = True

    @property
    def learning_rate(self) -> float:
        return LEARNING_RATES[self.optimizer]

    @property
    def rows(self) -> int:
        """Whole batches only, so that every step is the same work and nothing compiles twice."""
        return self.steps_per_epoch * self.batch_size

    @property
    def steps_per_round(self) -> int:
        return self.steps_per_epoch * self.epochs_per_round

    @property
    def flops_per_step(self) -> int:
        """Three matrix products a layer, less the gradient of the input, which nobody needs."""
        sizes = [fan_in * fan_out for fan_in, fan_out in pairwise(self.widths)]
        return 2 * self.batch_size * (3 * sum(sizes) - sizes[0])

    def is_activated(self, layer: int) -> bool:
        """Whether the activation follows this dense layer, counting from zero."""
        return self.activate_output or layer < len(self.widths) - 2


# A round takes the slowest peer about half a second on two cores.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "online",
            (784, 100, 50, 10),
            batch_size=1,
            steps_per_epoch=600,
            activation="tanh",
            activate_output=True,
            loss="mse",
            optimizer="sgd",
        ),
        Workload("tabular", (8, 64, 64, 1), 32, steps_per_epoch=516, loss="mse"),
        Workload("default", (784, 100, 10), 200, steps_per_epoch=100, epochs_per_round=5),
        Workload("medium", (784, 256, 128, 10), 128, steps_per_epoch=100),
        Workload("wide", (784, 1024, 1024, 10), 512, steps_per_epoch=6),
    )
}

# Batches that only a GPU has the threads for.
GPU_WORKLOADS = {"narrow": Workload("narrow", (64, 128, 128, 128, 16), 65_536, steps_per_epoch=4)}


def with_fitting_epoch(workload: Workload) -> Workload:
    """Give a workload of any shape an epoch about as long as those of the standard ones."""
    steps = min(500, 20_000 // workload.batch_size, 20 * 10**9 // workload.flops_per_step)
    return replace(workload, steps_per_epoch=max(steps, 2))
