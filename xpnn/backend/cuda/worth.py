"""Whether some work is worth a GPU. Its figures are reasoned, and have not been measured on one."""

from typing import NamedTuple

from xpnn.backend.threads import thread_limit

_CORE_RATE, _CARD_RATE = 5e10, 5e12  # multiply-adds a second
_WORK_A_THREAD = 2e6  # less does not repay the waits between threads
_SECONDS_A_CALL, _SECONDS_A_STEP, _SECONDS_AN_OPERATION = 2e-4, 1e-5, 2e-6
_COPIED_BYTES_A_SECOND = 1e10


class Work(NamedTuple):
    steps: float
    multiply_adds: float
    """In each step, as are the operations."""
    operations: int
    copied_bytes: int = 0
    """In all, if it is done on a GPU."""
    on_zeros: float = 0
    """Those of a step's multiply-adds that the CPU leaves out."""


def seconds_saved(work: Work) -> float:
    """By a GPU that is ready for it. Negative where the CPU is quicker."""
    needed = work.multiply_adds - work.on_zeros
    threads = min(max(needed / _WORK_A_THREAD, 1), thread_limit())
    on_cpu = needed / (threads * _CORE_RATE)
    on_gpu = _SECONDS_A_STEP + work.operations * _SECONDS_AN_OPERATION
    on_gpu += work.multiply_adds / _CARD_RATE
    once = _SECONDS_A_CALL + work.copied_bytes / _COPIED_BYTES_A_SECOND
    return work.steps * (on_cpu - on_gpu) - once
