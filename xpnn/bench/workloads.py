"""The networks that the benchmark trains, and for how long."""

from dataclasses import dataclass, replace
from functools import cached_property

from xpnn.bench import layers, networks
from xpnn.bench.networks import FASHION_IMAGE, Architecture

ACTIVATIONS = ("relu", "tanh", "sigmoid", "leaky_relu", "elu", "swish", "gelu", "softplus")
LOSSES = ("cross_entropy", "mse")
LEARNING_RATES = {"adam": 1e-3, "sgd": 1e-2, "momentum": 1e-3, "adamw": 1e-3, "rmsprop": 1e-4}
DTYPES = ("float32", "float64")
PRECISIONS = ("full", "tf32", "bfloat16")
AS_THEY_COME, NO_ZEROS, HALF_ZEROS = "as they come", "no zeros", "half zeros"

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
MOMENTUM = 0.9
WEIGHT_DECAY = 0.01
RMSPROP_DECAY = 0.99

SMALL_STEP_FLOPS = 20 * 10**6


@dataclass(frozen=True)
class Workload:
    """A network and its training schedule. `widths` and `activation` make a dense stack."""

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
    """Of the matrix products."""
    shuffle: bool = True
    inputs: str = AS_THEY_COME
    """Or `NO_ZEROS` or `HALF_ZEROS`. It matters to a contender that skips zeros."""
    network: Architecture | None = None
    """In place of a dense stack."""

    @cached_property
    def architecture(self) -> Architecture:
        return self.network or networks.dense_stack(
            self.widths, self.activation, self.activate_output
        )

    def has(self, kind: type[layers.Layer]) -> bool:
        return any(isinstance(layer, kind) for layer in layers.leaves(self.architecture.layers))

    @property
    def is_dense(self) -> bool:
        kinds = layers.Dense | layers.Activation | layers.Scale
        return all(isinstance(layer, kinds) for layer in self.architecture.layers)

    @property
    def is_small(self) -> bool:
        """Whether a step is so short that starting threads, or a call from Python, shows."""
        return self.flops_per_step < SMALL_STEP_FLOPS

    @property
    def is_plain(self) -> bool:
        """Whether it needs no more than scikit-learn and the NumPy contender have."""
        return (
            self.network is None
            and self.activation in ("relu", "tanh", "sigmoid")
            and self.optimizer in ("adam", "sgd")
        )

    @property
    def outputs(self) -> int:
        return layers.trace(self.architecture.layers, self.architecture.sample_shape)[0][-1]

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
        stack, sample = self.architecture.layers, self.architecture.sample_shape
        (_, forward), (_, first) = layers.trace(stack, sample), layers.trace(stack[:1], sample)
        return 2 * self.batch_size * (3 * forward - first)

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
        Workload("smooth", (784, 256, 128, 10), 128, 100, activation="tanh", inputs=NO_ZEROS),
        Workload("wide", (784, 1024, 1024, 10), 512, steps_per_epoch=6),
        Workload("lenet", (), 64, 40, network=networks.convnet(FASHION_IMAGE, (6, 16), 5, 120)),
        Workload("transformer", (), 32, 8, network=networks.transformer(64, 64, 4, blocks=2)),
        Workload("resnet", (), 64, 4, network=networks.resnet(FASHION_IMAGE, (16, 32, 64))),
        Workload("lstm", (), 32, 10, network=networks.lstm(64, 64, 128)),
    )
}

# Batches that only a GPU has the threads for.
GPU_WORKLOADS = {"narrow": Workload("narrow", (64, 128, 128, 128, 16), 65_536, steps_per_epoch=4)}


def with_fitting_epoch(workload: Workload) -> Workload:
    """Give a workload of any shape an epoch about as long as those of the standard ones."""
    steps = min(500, 20_000 // workload.batch_size, 20 * 10**9 // workload.flops_per_step)
    return replace(workload, steps_per_epoch=max(steps, 2))
