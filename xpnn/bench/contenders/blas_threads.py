"""Variants for the contenders that multiply through NumPy's BLAS."""

from collections.abc import Callable

from threadpoolctl import ThreadpoolController

from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem


class _OnOneThread(Trainer):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.problem)
        self.notes = trainer.notes
        self.trainer = trainer
        self.thread_pools = ThreadpoolController()

    def train(self, epochs: int) -> None:
        with self.thread_pools.limit(limits=1):
            self.trainer.train(epochs)

    def parameters(self) -> Parameters:
        return self.trainer.parameters()


def thread_variants(make: Callable[[Problem], Trainer], problem: Problem) -> dict[str, Trainer]:
    return {"all threads": make(problem), "one thread": _OnOneThread(make(problem))}
