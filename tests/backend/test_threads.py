import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from tests.support import (
    WITHOUT_BLAS,
    assert_same_weights,
    fit,
    in_parts,
    mlp,
    regression,
    run_python,
)
from xpnn.backend.threads import thread_limit

SIZES = 256, 256, 8
X, Y = regression(256, 256, 8)

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity")


@pytest.fixture
def helpers(monkeypatch):
    """Counts the helpers that a fit starts, for a network that does use some when it may."""
    if thread_limit() < 2:
        pytest.skip("only one thread is allowed here")
    net, started, start = mlp(*SIZES), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))

    def count():
        for thread in threading.enumerate():
            if thread.name == "xpnn":
                thread.join()
        started.clear()
        fit(net, X, Y, 1, 128)
        return len(started)

    assert count()
    return count


def test_threadpoolctl_limits_the_threads(helpers):
    with threadpool_limits(1):
        assert not helpers()
    assert helpers()


def test_limits_arrive_where_threadpoolctl_sees_no_blas():
    code = f"""{WITHOUT_BLAS}
    import joblib, numpy
    assert not threadpoolctl.threadpool_info()
    joblib.cpu_count = lambda: 8
    import xpnn
    from xpnn.backend.threads import thread_limit

    with threadpoolctl.threadpool_limits(3):
        print(thread_limit())
        with threadpoolctl.threadpool_limits(1, "blas"):
            print(thread_limit())
        with threadpoolctl.threadpool_limits(1, "openmp"):
            print(thread_limit())
    print(thread_limit())
    """
    done = run_python(code, OMP_NUM_THREADS="", VECLIB_MAXIMUM_THREADS=6)
    assert done.stdout.split() == ["3", "1", "3", "6"]


def test_xpnn_stands_in_only_for_a_blas_that_is_not_seen():
    kinds = {pool["internal_api"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    assert kinds
    assert "xpnn" not in kinds or kinds == {"xpnn"}


@pytest.mark.parametrize(
    ("value", "alone"), [("1", True), ("1,4", True), ("2", False), ("", False), ("0", False)]
)
def test_omp_num_threads_limits_the_threads(helpers, monkeypatch, value, alone):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert (helpers() == 0) == alone


@needs_affinity
def test_affinity_limits_the_threads(helpers):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert not helpers()
    finally:
        os.sched_setaffinity(0, cores)
    assert helpers()


def test_networks_train_side_by_side():
    def train(seed):
        net = mlp(*SIZES, seed=seed)
        fit(net, X, Y, 5, 64)
        return net

    with in_parts(2), ThreadPoolExecutor(4) as pool:
        for seed, net in enumerate(list(pool.map(train, range(4)))):
            assert_same_weights(net, train(seed))


def test_one_network_predicts_for_many_threads():
    net, inputs = mlp(*SIZES), [X + shift for shift in range(24)]
    expected = [net.predict(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(net.predict, inputs)), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_trains_on_threads_of_its_own():
    run_python("""
        import os, signal
        from tests.support import fit, in_parts, mlp, regression

        def train():
            with in_parts(3):
                return fit(mlp(), *regression()).loss

        losses = train()
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(train() != losses)
        assert os.wait()[1] == 0
    """)


def test_the_callers_subnormal_numbers_survive_training():
    fit(mlp(), *regression())
    smallest = np.array([1], np.int32).view(np.float32)
    assert (smallest * np.float32(2)).view(np.int32) == 2
