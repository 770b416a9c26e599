"""The libraries that race. Each one's module defines `variants(problem, device)`.

That returns one trainer for each way of writing the training run that is the fastest on some
shape or machine. The benchmark tries them all and races the best. Only a contender's own process
imports its module.
"""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    requires: tuple[str, ...] = ()
    device: str = "cpu"
    is_peer: bool = True
    environment: dict[str, str] = field(default_factory=dict)

    def missing_packages(self) -> list[str]:
        return [package for package in self.requires if find_spec(package) is None]


PEERS = (
    Contender("numpy", f"{__name__}.plain_numpy"),
    Contender("scikit-learn", f"{__name__}.scikit_learn"),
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


def all_contenders(device: str = "cpu") -> list[Contender]:
    """xpnn on the CPU and on `device`, then that device's peers, installed or not."""
    own = Contender("xpnn", f"{__name__}.xpnn_fit", is_peer=False)
    if device == "cpu":
        return [own, *PEERS]
    return [own, *(replace(one, device=device) for one in (own, *GPU_PEERS))]
