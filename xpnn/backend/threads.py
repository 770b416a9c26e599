"""How many threads a step may use."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache

import numpy  # noqa: F401  (it loads the libraries that are sought here)
import threadpoolctl


@cache
def _cores(affinity: int) -> int:
    """joblib counts the affinity too, so each affinity has an answer of its own."""
    import joblib  # knows containers' CPU quotas, and is slow to import

    return joblib.cpu_count()


def _count_in(variable: str) -> int | None:
    """A list has a count for each level of nesting, of which the outermost applies."""
    outermost = os.environ.get(variable, "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


class _OwnLimit(threadpoolctl.LibController):
    """Takes the place of a BLAS that threadpoolctl cannot see, such as Apple's Accelerate.

    threadpoolctl makes a controller only for a loaded library, so this one names NumPy's.
    """

    user_api, internal_api = "blas", "xpnn"
    filename_prefixes = ("_multiarray_umath",)
    _limit = _count_in("VECLIB_MAXIMUM_THREADS") or os.cpu_count() or 1

    def get_num_threads(self) -> int:
        return _OwnLimit._limit

    def set_num_threads(self, num_threads: int) -> None:
        _OwnLimit._limit = num_threads if num_threads > 0 else os.cpu_count() or 1

    def get_version(self) -> None:
        return None


def _find_blas_limits() -> list[Callable[[], int]]:
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    if libraries:
        return [library.get_num_threads for library in libraries]
    threadpoolctl.register(_OwnLimit)
    return [lambda: _OwnLimit._limit]


# Found on import, since `threadpool_limits` reaches only what was registered before its call.
_BLAS_LIMITS = _find_blas_limits()


works_alone = ContextVar("works_alone", default=False)
"""Set in a thread whose steps must take no helpers, as when each core has a network of its own."""


def thread_limit() -> int:
    """The least of the CPU quota, the affinity, OMP_NUM_THREADS and the limit set on BLAS.

    The last is how `threadpoolctl` and joblib's workers reach xpnn.
    """
    if works_alone.get():
        return 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    limits = [_cores(affinity), _count_in("OMP_NUM_THREADS"), *(limit() for limit in _BLAS_LIMITS)]
    return min(limit for limit in limits if limit)
