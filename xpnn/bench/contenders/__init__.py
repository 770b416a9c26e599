"""The libraries that race. Each one's module defines `variants(problem, device)`.

That returns one trainer for each way of writing the training run that is the fastest on some
shape or machine. The benchmark tries them all and races the best. Only a contender's own process
imports its module.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from xpnn.bench.workloads import Workload


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    requires: tuple[str, ...] = ()
    device: str = "cpu"
    is_peer: bool = True
    environment: dict[str, str] = field(default_factory=dict)
    is_plain: bool = False
    """Whether it has only dense layers in full precision, three activations, Adam and SGD."""
    precision: str | None = None
    """In place of the workload's."""

    def can_train(self, workload: Workload) -> bool:
        return workload.is_plain or not self.is_plain

    def missing_packages(self) -> list[str]:
        return [package for package in self.requires if find_spec(package) is None]


PEERS = (
    Contender("numpy", f"{__name__}.plain_numpy", is_plain=True),
    Contender("scikit-learn", f"{__name__}.scikit_learn", is_plain=True),
    Contender("torch", f"{__name__}.torch_eager", ("torch",)),
    Contender("torch-compile", f"{__name__}.torch_compiled", ("torch",)),
    Contender("jax", f"{__name__}.jax_scan", ("jax", "optax")),
    # Up to twice as fast on small steps. XLA sizes its pool once a process, so it is no variant.
    Contender(
        "jax-1-thread", f"{__name__}.jax_scan", ("jax", "optax"), environment={"PJRT_NPROC": "1"}
    ),
)


GPU_PEERS = (
    Contender("torch", f"{__name__}.torch_eager", ("torch",)),
    Contender("torch-compile", f"{__name__}.torch_compiled", ("torch",)),
    Contender("torch-graph", f"{__name__}.torch_graph", ("torch",)),
    # Left alone, JAX takes most of the card's memory from the others.
    Contender(
        "jax",
        f"{__name__}.jax_scan",
        ("jax", "optax"),
        environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    ),
)


def beside_bfloat16(contenders: Sequence[Contender]) -> list[Contender]:
    """Hold the peers to float32, and add those that have bfloat16 again, out of the running."""
    return [
        *(replace(one, precision="full") if one.is_peer else one for one in contenders),
        *(
            replace(one, name=f"{one.name}-bf16", is_peer=False)
            for one in contenders
            if one.is_peer and not one.is_plain
        ),
    ]


def all_contenders(device: str = "cpu") -> list[Contender]:
    """xpnn on the CPU and on `device`, then that device's peers, installed or not."""
    own = Contender("xpnn", f"{__name__}.xpnn_fit", is_peer=False)
    if device == "cpu":
        return [own, *PEERS]
    return [own, *(replace(one, device=device) for one in (own, *GPU_PEERS))]
