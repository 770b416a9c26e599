"""Times the sides of a case in alternating rounds, each in a process of its own."""

import multiprocessing
import statistics
import time
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from xpnn.bench.environment import enter, wait_until_idle, without_handicaps
from xpnn.bench.interfaces.case import Case, Job, Rival


@dataclass
class Side:
    seconds: float
    """Of one call: the median of the rounds."""
    round_seconds: list[float]
    score: float


@dataclass
class Outcome:
    case: str
    description: str
    peer: str
    """The fastest rival."""
    sides: dict[str, Side] = field(default_factory=dict)
    """Under "xpnn" and "peer"."""
    rivals: dict[str, Side] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    ratio: float | None = None
    """The peer's time over xpnn's."""
    skipped: str | None = None
    error: str | None = None


# These two, and the five functions below, live in a side's process.
_job: Job
_threads: int | None = None


def _start(environment: Mapping[str, str]) -> None:
    enter(environment)
    warnings.simplefilter("ignore", ConvergenceWarning)


def _prepare(case: Case, folder: Path | None, rival: Rival | None) -> None:
    global _job
    _job = case.prepare(rival is not None, folder, **(rival.options if rival else {}))
    _time(None)


def _choose_threads(is_peer: bool) -> None:
    """A peer keeps the faster of all threads and one. xpnn runs as it comes."""
    global _threads
    trials = {threads: _time(threads) for threads in (None, 1)}  # all sides train alike
    _threads = min(trials, key=trials.__getitem__) if is_peer else None


def _time(threads: int | None) -> float:
    with threadpool_limits(threads):
        start = time.perf_counter()
        for _ in range(_job.repeats):
            _job.call()
        seconds = time.perf_counter() - start
    wait_until_idle()
    return seconds / _job.repeats


def _round() -> float:
    return _time(_threads)


def _finish() -> float:
    from joblib.externals.loky import get_reusable_executor

    score = float(_job.score())
    get_reusable_executor().shutdown()  # or a grid search's idle workers keep this process alive
    return score


class Duels:
    """Keeps the processes while the cases come from one module, which saves their imports.

    Another module's cases start afresh, so that no library's settings carry over to them.
    """

    def __init__(self, rounds: int, folder: Path | None, without: Collection[str] = ()) -> None:
        """With no rounds, each side only makes its first call, to fill the compile caches."""
        self.rounds, self.folder, self.without = rounds, folder, without
        self._pools: dict[str | None, ProcessPoolExecutor] = {}
        self._module: str | None = None

    def run(self, case: Case) -> Outcome:
        outcome = Outcome(case.name, case.description, case.rivals[0].name)
        outcome.left_out = [one.name for one in case.rivals if one.name in self.without]
        rivals = [one for one in case.rivals if one.name not in self.without]
        if not rivals:
            outcome.skipped = "it has no other peer"
            return outcome
        try:
            sides = self._take_turns(case, rivals)
        except (FileNotFoundError, ModuleNotFoundError) as error:
            outcome.skipped = str(error)
        except Exception as error:
            outcome.error = f"{type(error).__name__}: {error}"
            self.close()  # a process may have died
        else:
            if sides:
                ours, *theirs = sides
                outcome.rivals = {one.name: side for one, side in zip(rivals, theirs, strict=True)}
                outcome.peer, best = min(outcome.rivals.items(), key=lambda pair: pair[1].seconds)
                outcome.sides = {"xpnn": ours, "peer": best}
                outcome.ratio = best.seconds / ours.seconds
        return outcome

    def close(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(ProcessPoolExecutor.shutdown, self._pools.values()))
        self._pools.clear()

    def _take_turns(self, case: Case, rivals: list[Rival]) -> list[Side]:
        """xpnn's side, then each rival's."""
        prepare: Any = getattr(case.prepare, "func", case.prepare)
        if prepare.__module__ != self._module:
            self._module = prepare.__module__
            self.close()
        lanes = [(self._pool(rival), rival) for rival in (None, *rivals)]
        with without_handicaps():  # new processes start here, side by side
            wait([pool.submit(bool, case) for pool, _ in lanes])
        for pool, rival in lanes:
            pool.submit(_prepare, case, self.folder, rival).result()
            if self.rounds:
                pool.submit(_choose_threads, rival is not None).result()
        turns = [[pool.submit(_round).result() for pool, _ in lanes] for _ in range(self.rounds)]
        scores = [pool.submit(_finish).result() for pool, _ in lanes]
        return [
            Side(statistics.median(times), list(times), scores[lane])
            for lane, times in enumerate(zip(*turns, strict=True))
        ]

    def _pool(self, rival: Rival | None) -> ProcessPoolExecutor:
        name, environment = (rival.name, rival.environment) if rival else (None, {})
        if name not in self._pools:
            context = multiprocessing.get_context("spawn")
            self._pools[name] = ProcessPoolExecutor(1, context, _start, (environment,))
        return self._pools[name]
