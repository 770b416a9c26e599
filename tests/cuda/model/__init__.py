"""A stand-in for a GPU: models of CuPy, the driver and cuBLAS, around a simulator of kernels.

Each is as strict as the documentation of the real thing. All of xpnn runs on top, unchanged.
"""

import contextlib
import importlib
import pickle
import sys
from unittest import mock

from tests.cuda.model import arrays, blas, runtime, simulator
from xpnn.backend.cuda import cards, cublas, stages
from xpnn_kernels.cuda import library as kernels


@contextlib.contextmanager
def simulated_card(threads=4, run_kernel=simulator.run, compiles=False):
    """Few threads a block by default, since each runs in Python.

    With `compiles`, each kernel is also built for an H100, though that code is not what runs.
    """
    users = [
        importlib.import_module(f"xpnn.backend.cuda.{name}")
        for name in ("driver", "plan", "segment", "transfer")
    ]
    driver, *_, transfer = users
    card = runtime.Card(run_kernel)
    cupy, cupyx = arrays.modules(card, runtime.namespace(card))
    library = blas.Library(card)
    usual = stages.tuning_for

    def tuning(*settings):
        return usual(*settings)._replace(threads=threads or usual(*settings).threads)

    def machine_code(kernel, capability):
        if compiles:
            kernels.machine_code(kernel, capability)
        return pickle.dumps(kernel)

    def forget():
        cards.forget()
        driver._driver.cache_clear()

    with contextlib.ExitStack() as stack:
        for name, module in (("cupy", cupy), ("cupyx", cupyx)):
            stack.callback(sys.modules.__setitem__, name, sys.modules[name])
            sys.modules[name] = module
        for owner, name, value in (
            *((user, "cupy", cupy) for user in users),
            (transfer, "cupyx", cupyx),
            (cards, "has_driver", lambda: True),
            (cublas, "library", lambda: library),
            (driver, "machine_code", machine_code),
            (stages, "tuning_for", tuning),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(forget)
        forget()
        yield card
