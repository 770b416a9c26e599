"""How many threads a step may use."""

import os
from collections.abc import Callable
from functools import cache


@cache
def _cores(affinity: int) -> int:
    """joblib counts the affinity too, so each affinity has an answer of its own."""
    import joblib  # knows containers' CPU quotas, and is slow to import

    return joblib.cpu_count()


@cache
def _blas_limits() -> list[Callable[[], int]]:
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library.get_num_threads for library in libraries]


def thread_limit() -> int:
    """The least of the CPU quota, the affinity, OMP_NUM_THREADS and the limit set on BLAS.

    The last is how `threadpoolctl` and joblib's workers reach xpnn.
    """
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    limits = [_cores(affinity), *(limit() for limit in _blas_limits())]
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal():
        limits.append(int(outermost))
    return min(limit for limit in limits if limit)
