"""What each rank of the benchmark runs. The contenders take turns, so they meet the same noise."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from xpnn import distributed
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import SEED, Parameters, Problem, make_problem, training_loss
from xpnn.bench.workloads import WORKLOADS
from xpnn.distributed.job import job

_REDUCTIONS = 50


class RanksTrainer(XpnnTrainer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, "cpu")
        layers, loss = self.network.layers, self.network.loss
        self.network = distributed.Network(layers, loss, device="cpu", seed=SEED)


class TorchRanksTrainer(Trainer):
    """With the fused optimizer, no loader, and DistributedDataParallel's quickest settings."""

    def __init__(self, problem: Problem) -> None:
        import torch
        from torch import nn

        super().__init__(problem)
        workload, modules = problem.workload, []
        self.dense = [nn.Linear(*pair) for pair in pairwise(workload.widths)]
        for index, (weights, bias) in enumerate(problem.initial_parameters):
            state = {"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)}
            self.dense[index].load_state_dict(state)
            modules += [self.dense[index], *([nn.ReLU()] if workload.is_activated(index) else [])]
        self.model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*modules), gradient_as_bucket_view=True, static_graph=True
        )
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), workload.learning_rate, fused=True
        )
        self.loss = nn.MSELoss() if workload.loss == "mse" else nn.CrossEntropyLoss()
        self.x, self.y = torch.tensor(problem.x), torch.tensor(problem.y)
        self.batches = map(torch.tensor, problem.epoch_batches())

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in next(self.batches)[:, job().rank :: job().size].contiguous():
                self.optimizer.zero_grad()
                output = self.model(self.x.index_select(0, rows))
                self.loss(output, self.y.index_select(0, rows)).backward()
                self.optimizer.step()

    def parameters(self) -> Parameters:
        return [(d.weight.numpy(force=True).T, d.bias.numpy(force=True)) for d in self.dense]


def _join_gloo(rendezvous: str) -> None:
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributed.init_process_group(
        "gloo", Path(rendezvous).as_uri(), rank=job().rank, world_size=job().size
    )


def _seconds(call: Callable[[], object], is_alone: bool) -> float:
    """Those that have no part in it sleep."""
    job().roll_call(True)
    job().gather(None)
    start = time.perf_counter()
    if job().rank == 0 or not is_alone:
        call()
    return max(job().roll_call(time.perf_counter() - start))


def measure(problem: Problem, rounds: int, has_torch: bool) -> dict[str, Any]:
    workload = problem.workload
    share = replace(workload, batch_size=max(1, workload.batch_size // job().size))
    part = replace(problem, workload=share, x=problem.x[: share.rows], y=problem.y[: share.rows])
    trainers: dict[str, Trainer] = {
        "one": XpnnTrainer(problem, "cpu"),
        "share": XpnnTrainer(part, "cpu"),
        "ranks": RanksTrainer(problem),
    }
    if has_torch:
        trainers["torch"] = TorchRanksTrainer(problem)
    size = sum(array.size for pair in problem.initial_parameters for array in pair)
    flat = np.zeros(size, workload.dtype)

    def reduce() -> None:
        for _ in range(_REDUCTIONS):
            np.add(flat, 0, out=flat)  # as in training, this core wrote it last
            job().add_up(flat)

    turns: dict[str, tuple[Callable[[], object], int]] = {
        name: (partial(trainer.train, workload.epochs_per_round), workload.steps_per_round)
        for name, trainer in trainers.items()
    }
    turns["reduce"] = reduce, _REDUCTIONS
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(1 + rounds):
        for name, (call, steps) in turns.items():
            times[name].append(_seconds(call, is_alone=name in ("one", "share")) / steps)
    del trainers["share"]
    return {
        "workload": workload.name,
        "batch_size": workload.batch_size,
        "gradient_bytes": flat.nbytes,
        "seconds": {name: statistics.median(each[1:]) for name, each in times.items()},
        "losses": {name: training_loss(problem, t.parameters()) for name, t in trainers.items()},
    }


def main(settings: dict[str, Any]) -> None:
    if has_torch := find_spec("torch") is not None:
        _join_gloo(settings["rendezvous"])
    folder = settings["data"] and Path(settings["data"])
    results = [
        measure(make_problem(WORKLOADS[name], folder), settings["rounds"], has_torch)
        for name in settings["workloads"]
    ]
    if has_torch:
        sys.modules["torch"].distributed.destroy_process_group()
    if job().rank == 0:
        Path(settings["results"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
