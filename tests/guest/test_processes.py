"""Training beside, and inside, other processes and threads."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_same_weights, fit, mlp, regression, run_python

X, Y = regression()

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")


def trained(net):
    fit(net, X, Y)
    return net


def under_spawn(nets):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(trained, nets))


def under_joblib(nets):
    """With no threshold, every array reaches the workers as a read-only map."""
    return joblib.Parallel(2, max_nbytes=0)(map(joblib.delayed(trained), nets))


@pytest.mark.parametrize("run", [under_spawn, under_joblib])
def test_workers_go_on_from_the_parents_training(run):
    nets = [trained(mlp(dropout=0.2, seed=seed)) for seed in range(3)]
    for result, net in zip(run(nets), nets, strict=True):
        assert_same_weights(result, trained(net))


FORKING = """
    import os, signal, sys, threading
    import numpy as np
    from tests.support import DeclaredDense, fit, in_parts, mlp, regression
    from xpnn import Network

    x, y = regression()

    def in_a_child(check):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(not check())
        assert os.waitpid(child, 0)[1] == 0
"""


@needs_fork
def test_a_fork_while_a_thread_is_inside_a_users_layer():
    run_python(f"""{FORKING}
    inside, go_on = threading.Event(), threading.Event()

    class Waits(DeclaredDense):
        def forward(self, x):
            if threading.current_thread().daemon:
                inside.set()
                go_on.wait()
            return super().forward(x)

    net = Network([Waits(np.ones((4, 2)))], "mse")
    expected = net.predict(x)
    threading.Thread(target=net.predict, args=[x], daemon=True).start()
    inside.wait()
    in_a_child(lambda: (net.predict(x) == expected).all() and fit(net, x, y).loss)
    """)


@needs_fork
def test_forks_while_a_thread_records_trains_and_predicts():
    run_python(f"""{FORKING}
    shared = mlp()

    def work(rows=50):
        return fit(mlp(), x, y).loss, shared.predict(x[:rows]).tolist()

    def keep_busy():
        while not done:
            work(np.random.default_rng().integers(1, 50))

    with in_parts(2):
        expected, done = work(), False
        sys.setswitchinterval(1e-5)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(40):
            in_a_child(lambda: work() == expected)
        done = True
    """)


@needs_fork
def test_a_fork_while_a_thread_compiles(tmp_path):
    code = f"""{FORKING}
    from xpnn_kernels.cpu import library

    gather = lambda name: library.kernel("gather", "gather", np.dtype(name), np.dtype("float32"))
    threading.Thread(target=gather, args=["uint8"]).start()
    while not library._lock.locked():
        pass
    in_a_child(lambda: gather("uint8") and gather("int16"))
    """
    run_python(code, NUMBA_CACHE_DIR=tmp_path)


def test_a_second_fit_at_once_is_refused_and_disturbs_nothing():
    net, expected = mlp(), mlp()

    def intrude(*_):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="already being"):
            pool.submit(fit, net, X, -Y, optimizer="sgd").result()
        with pytest.raises(RuntimeError, match="already being"):
            fit(net, X, -Y)

    fit(net, X, Y, callbacks=[intrude])
    assert_same_weights(trained(net), trained(trained(expected)))


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def at_once(*calls):
    gate = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (gate.wait(), call())[1], calls))


def test_threads_that_race_to_a_new_networks_first_call(eager_switching):
    answer, expected = mlp().predict(X), trained(mlp())
    for _ in range(30):
        net = mlp()
        assert_array_equal(at_once(*[lambda net=net: net.predict(X)] * 3), [answer] * 3)
        net = mlp()
        at_once(lambda net=net: trained(net), *[lambda net=net: net.predict(X)] * 2)
        assert_same_weights(net, expected)


def test_threads_that_ask_for_single_rows_get_their_own_answers(eager_switching):
    net = mlp()
    expected = [mlp().predict(X[row : row + 1]) for row in range(4)]
    calls = [
        lambda row=row: [net.predict(X[row : row + 1]) for _ in range(300)] for row in range(4)
    ]
    for answers, answer in zip(at_once(*calls), expected, strict=True):
        assert_array_equal(answers, [answer] * 300)


def test_a_thread_may_begin_training_after_the_main_one_has_ended():
    done = run_python("""
        import threading, numpy as np, xpnn

        def train():
            threading.main_thread().join()
            x = np.eye(256)
            xpnn.Network([xpnn.FCLayer(256, 256)], "mse").fit(x, x, 1, 256)

        threading.Thread(target=train).start()
    """)
    assert "epoch 1/1" in done.stdout, done.stderr
