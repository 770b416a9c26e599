"""Times the two sides of a case in alternating rounds, each in a process of its own."""

import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from xpnn.bench.interfaces.case import Case, Job
from xpnn.bench.worker import HANDICAPS, _environment_without, _wait_until_idle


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
    sides: dict[str, Side] = field(default_factory=dict)
    """Under "xpnn" and "peer"."""
    ratio: float | None = None
    """The peer's time over xpnn's."""
    skipped: str | None = None
    error: str | None = None


# These two, and the four functions below, live in a side's process.
_job: Job
_threads: int | None = None


def _warm_up(case: Case, is_peer: bool, folder: Path | None) -> None:
    """A peer keeps the faster of all threads and one. xpnn runs as it comes."""
    global _job, _threads
    warnings.simplefilter("ignore", ConvergenceWarning)
    _job = case.prepare(is_peer, folder)
    _time(None)
    trials = {threads: _time(threads) for threads in (None, 1)}  # both sides train alike
    _threads = min(trials, key=trials.__getitem__) if is_peer else None


def _time(threads: int | None) -> float:
    with threadpool_limits(threads):
        start = time.perf_counter()
        for _ in range(_job.repeats):
            _job.call()
        seconds = time.perf_counter() - start
    _wait_until_idle()
    return seconds / _job.repeats


def _round() -> float:
    return _time(_threads)


def _finish() -> float:
    from joblib.externals.loky import get_reusable_executor

    score = float(_job.score())
    get_reusable_executor().shutdown()  # or a grid search's idle workers keep this process alive
    return score


def duel(case: Case, rounds: int, folder: Path | None) -> Outcome:
    outcome = Outcome(case.name, case.description, case.peer)
    try:
        outcome.sides = _take_turns(case, rounds, folder)
        outcome.ratio = outcome.sides["peer"].seconds / outcome.sides["xpnn"].seconds
    except (FileNotFoundError, ModuleNotFoundError) as error:
        outcome.skipped = str(error)
    except Exception as error:
        outcome.error = f"{type(error).__name__}: {error}"
    return outcome


def _take_turns(case: Case, rounds: int, folder: Path | None) -> dict[str, Side]:
    context = multiprocessing.get_context("spawn")
    with _environment_without(HANDICAPS), ExitStack() as stack:
        pools = {
            side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in ("xpnn", "peer")
        }
        for side, pool in pools.items():
            pool.submit(_warm_up, case, side == "peer", folder).result()
        times: dict[str, list[float]] = {side: [] for side in pools}
        for _ in range(rounds):
            for side, pool in pools.items():
                times[side].append(pool.submit(_round).result())
        return {
            side: Side(statistics.median(times[side]), times[side], pool.submit(_finish).result())
            for side, pool in pools.items()
        }
