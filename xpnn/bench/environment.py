"""The environment that a contender's process starts in, and when it has gone quiet."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import joblib

from xpnn_kernels.cache import cache_folder

# These would slow the peers: they pin OpenBLAS to older kernels, or put threads to sleep early.
HANDICAPS = (
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
    *("OPENBLAS_THREAD_TIMEOUT", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"),
)
_JAX_CACHE = "JAX_COMPILATION_CACHE_DIR"


@contextmanager
def without_handicaps() -> Iterator[None]:
    removed = {name: os.environ.pop(name) for name in HANDICAPS if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)


def enter(environment: Mapping[str, str]) -> None:
    """Set a new process up, before it imports a peer. PyTorch keeps a compile cache unasked."""
    os.environ.update(environment)
    kernels = cache_folder()
    if root := os.environ.get(_JAX_CACHE) or (kernels and f"{kernels}-jax"):
        # XLA splits its loops by the size of its pool, so each size has a cache of its own.
        threads = os.environ.get("PJRT_NPROC") or joblib.cpu_count()
        os.environ[_JAX_CACHE] = os.path.join(root, f"threads-{threads}")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def wait_until_idle(interval: float = 0.02, patience: float = 1.0) -> None:
    """Thread pools spin for a while after their work, and would take the next contender's cores."""
    for _ in range(round(patience / interval)):
        start = time.process_time()
        time.sleep(interval)
        if time.process_time() - start < interval / 10:
            return
