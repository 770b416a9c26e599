"""Times contenders on one problem, in alternating rounds."""

from collections.abc import Iterator, Sequence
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

    Those that cannot express the problem sit out.
    """
    results = [Result(one) for one in contenders if one.can_train(problem.workload)]
    with ExitStack() as stack:
        workers = workers or stack.enter_context(closing(Workers()))
        lanes = [(result, workers.of(result.contender)) for result in results]
        turns = len(lanes) * (rounds + 2)
        progress = stack.enter_context(
            tqdm(desc=problem.workload.name, total=turns, leave=False, disable=None)
        )

        def take_turns() -> Iterator[tuple[Result, Worker]]:
            for result, worker in lanes:
                if result.error is None:
                    yield result, worker
                progress.update()

        for result, worker in take_turns():
            with _recording_failure(result):
                result.variant, result.notes = worker.warm_up(problem)
        for _ in range(rounds):
            for result, worker in take_turns():
                with _recording_failure(result):
                    result.step_seconds.append(worker.time_round())
        for result, worker in take_turns():
            with _recording_failure(result):
                result.loss = worker.loss()
    return results


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except ContenderError as error:
        result.error = str(error)
