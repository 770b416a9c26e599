import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def elsewhere():
    """Calls a function in another process, since the peers' settings and threads would last."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            # These tests check what the peers compute, and not how fast.
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
