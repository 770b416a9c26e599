"""The machine's arithmetic peak, measured."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import address_of, c_function
from xpnn_kernels.cpu.target import host

_REPEATS = 20_000_000  # some tens of milliseconds


def measure_peak(dtype: str, threads: int) -> float:
    """Floating-point operations a second, with every thread doing multiply-adds in registers."""
    number = np.dtype(dtype)
    chains = host().tile_rows(host().tile_vectors) * host().tile_vectors
    elements = chains * host().lanes(number)
    spin = c_function(kernel("spin", "multiply_adds", number, chains))

    def work(_: int) -> None:
        data = np.full(elements, 0.3, number)
        spin(address_of(data), _REPEATS)

    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return 2 * elements * _REPEATS * threads / min(times)
