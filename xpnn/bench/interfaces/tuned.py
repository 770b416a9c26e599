"""The main benchmark's peers, each in its fastest variant, as the rivals of a case."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from xpnn.bench.contenders import PEERS, Contender
from xpnn.bench.interfaces.case import Job, Rival
from xpnn.bench.problem import Parameters, Problem
from xpnn.bench.worker import Runner

JAX = "jax", "jax-1-thread"


def rivals(*names: str, module: str | None = None) -> tuple[Rival, ...]:
    """Each passes its `contender` to the case. `module` has other variants than its own."""
    chosen = (replace(one, module=module or one.module) for one in PEERS if one.name in names)
    return tuple(
        Rival(one.name, (*one.requires, one.name)[0], {"contender": one}, one.environment)
        for one in chosen
    )


def training(
    contender: Contender, problem: Problem, loss: Callable[[Problem, Parameters], float]
) -> Job:
    """A round of its training. It has already trained for `WARM_UP_EPOCHS`."""
    runner = Runner(contender)
    runner.compile(problem)
    runner.choose()
    call = partial(runner.trainer.train, problem.workload.epochs_per_round)
    return Job(call, lambda: loss(problem, runner.trainer.parameters()))
