"""Times contenders on one problem, in alternating rounds."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

from xpnn.bench.contenders import Contender
from xpnn.bench.problem import Problem
from xpnn.bench.worker import ContenderError, Worker, Workers


@dataclass
class Result:
    """What one contender did. `step_seconds` has an entry a round."""

    contender: Contender
    step_seconds: list[float] = field(default_factory=list)
    loss: float | None = None
    variant: str | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def race(
    problem: Problem, contenders: Sequence[Contender], rounds: int, workers: Workers | None = None
) -> list[Result]:
    """Contenders take turns, so that a noisy spell on the machine slows them all alike.

    Those that cannot express the problem sit out. With no rounds, the others only compile.
    """
    results = [Result(one) for one in contenders if one.can_train(problem.workload)]
    with ExitStack() as stack:
        workers = workers or stack.enter_context(closing(Workers()))
        lanes = [(result, workers.of(result.contender)) for result in results]
        progress = stack.enter_context(
            tqdm(desc=problem.workload.name, total=rounds + 3, leave=False, disable=None)
        )

        def each(task: Callable[[Result, Worker], None], at_once: bool = False) -> None:
            def attempt(result: Result, worker: Worker) -> None:
                if result.error is None:
                    with _recording_failure(result):
                        task(result, worker)

            pool = ThreadPoolExecutor(len(lanes) + 1 if at_once else 1)
            try:
                for future in [pool.submit(attempt, *lane) for lane in lanes]:
                    future.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for them
            progress.update()

        each(lambda _, worker: worker.compile(problem), at_once=True)
        if rounds:
            each(_choose)
            for _ in range(rounds):
                each(lambda result, worker: result.step_seconds.append(worker.time_round()))
            each(_score, at_once=True)
    return results


def _choose(result: Result, worker: Worker) -> None:
    result.variant, result.notes = worker.choose()


def _score(result: Result, worker: Worker) -> None:
    result.loss = worker.loss()


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except ContenderError as error:
        result.error = str(error)
