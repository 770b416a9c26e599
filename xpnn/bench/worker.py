"""A contender in a process of its own, so that no two libraries share threads or memory."""

import importlib
import math
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from xpnn.bench.contenders import Contender
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.environment import enter, wait_until_idle, without_handicaps
from xpnn.bench.problem import Problem, training_loss

# After one epoch to settle, each variant of a contender is timed over this many.
TRIAL_EPOCHS = 2
WARM_UP_EPOCHS = 1 + TRIAL_EPOCHS
# One that takes this many times as long as the best gets no second trial.
HOPELESS = 4


class ContenderError(Exception):
    """A contender raised an exception, or its process died."""


class Worker:
    """The benchmark's handle on a contender's process. Every call leaves that process idle."""

    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, contender))
        with without_handicaps():
            self._process.start()
        far_end.close()

    def compile(self, problem: Problem) -> None:
        """Build and compile every variant. Nothing is timed, so others may work meanwhile."""
        self._call("compile", problem)

    def choose(self) -> tuple[str, list[str]]:
        """Keep the fastest variant. Returns its name and its notes."""
        return self._call("choose")

    def time_round(self) -> float:
        """Train for one round, and return the seconds a step took."""
        return self._call("time_round")

    def loss(self) -> float:
        return self._call("loss")

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def close(self) -> None:
        """An idle process exits when its pipe closes; a busy one is killed."""
        self._connection.close()
        self._process.join(timeout=3)
        self._process.kill()
        self._process.join()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise ContenderError(f"its process died with code {self._process.exitcode}") from None
        if isinstance(reply, ContenderError):
            raise reply
        return reply


class Workers:
    """Keeps each contender's process from one race to the next, which saves its imports."""

    def __init__(self) -> None:
        self._kept: list[tuple[Contender, Worker]] = []

    def of(self, contender: Contender) -> Worker:
        for known, worker in self._kept:
            if known is contender and worker.is_alive:
                return worker
        self._kept.append((contender, worker := Worker(contender)))
        return worker

    def close(self) -> None:
        with ThreadPoolExecutor() as pool:  # each takes a while to unload its library
            list(pool.map(Worker.close, (worker for _, worker in self._kept)))


class Runner:
    """The far side of `Worker`."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender

    def compile(self, problem: Problem) -> None:
        module = importlib.import_module(self.contender.module)
        if precision := self.contender.precision:
            problem = replace(problem, workload=replace(problem.workload, precision=precision))
        self.variants: dict[str, Trainer] = module.variants(problem, self.contender.device)
        for trainer in self.variants.values():
            trainer.compile()

    def choose(self) -> tuple[str, list[str]]:
        variants, self.variants = self.variants, {}
        for trainer in variants.values():
            trainer.train(1)
        best = dict.fromkeys(variants, math.inf)
        for _ in range(TRIAL_EPOCHS):
            limit = HOPELESS * min(best.values())
            for name in [name for name, seconds in best.items() if seconds <= limit]:
                best[name] = min(best[name], _time_training(variants[name], epochs=1))
        fastest = min(best, key=best.__getitem__)
        self.trainer = variants[fastest]
        return fastest, self.trainer.notes

    def time_round(self) -> float:
        workload = self.trainer.problem.workload
        return _time_training(self.trainer, workload.epochs_per_round) / workload.steps_per_round

    def loss(self) -> float:
        return training_loss(self.trainer.problem, self.trainer.parameters())


def _serve(connection: Connection, contender: Contender) -> None:
    # Ctrl-C is for the parent to handle, and standard output is for its report alone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    enter(contender.environment)
    runner = Runner(contender)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(runner, method)(*arguments)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                reply = ContenderError(f"{type(error).__name__}: {first_line}")
            wait_until_idle()
            connection.send(reply)


def _time_training(trainer: Trainer, epochs: int) -> float:
    start = time.perf_counter()
    trainer.train(epochs)
    return time.perf_counter() - start
