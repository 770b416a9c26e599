"""What a job writes, what it refuses, and how it ends."""

import textwrap

import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import WITHOUT_BLAS, weights_of

START = """
    import os, signal, sys
    import pytest
    import xpnn
    from xpnn import distributed
    from tests.distributed.cases import X, Y, dense
    from tests.support import TextbookDense, fit, normal

    rank = distributed.rank()
    make = lambda *layers, **options: dense(distributed.Network, *layers, **options)
"""


@pytest.fixture
def script(mpiexec):
    def run(code, *arguments, ranks=2, **options):
        return mpiexec(ranks, textwrap.dedent(START) + textwrap.dedent(code), *arguments, **options)

    return run


def test_one_rank_writes_progress_and_checkpoints(script, tmp_path):
    code = """
        steps = xpnn.Checkpoint(f"{sys.argv[1]}/steps{rank}", every_steps=3)
        timed = xpnn.Checkpoint(f"{sys.argv[1]}/timed{rank}", every_seconds=1e-3)
        make().fit(X, Y, 3, 8, callbacks=[steps, timed])
        assert xpnn.load(f"{sys.argv[1]}/steps0").epochs_done == 3
    """
    assert script(code, tmp_path).count("epoch 3/3") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["steps0", "timed0"]


def test_a_job_that_lost_a_rank_goes_on_to_the_same_bits(script, tmp_path):
    code = """
        path, dies = sys.argv[1], len(sys.argv) > 2

        def batches():
            for start in range(0, 49, 7):
                if dies and rank == 1 and net.steps_done > 9:
                    os.kill(os.getpid(), signal.SIGKILL)
                yield X[start : start + 6 + start % 2], Y[start : start + 6 + start % 2]

        net = distributed.load(path) if os.path.exists(path) else make(xpnn.Dropout(0.3))
        checkpoint = xpnn.Checkpoint(path, every_steps=3)
        net.fit(batches, until_epoch=4, callbacks=[checkpoint], verbose=False)
    """
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    script(code, broken, "dies", succeeds=False)
    assert xpnn.load(broken).steps_done == 9
    script(code, broken)
    script(code, unbroken)
    assert_array_equal(weights_of(xpnn.load(broken)), weights_of(xpnn.load(unbroken)))


FAILURES = {
    "before fit": ("if rank: raise OSError('no file')\nfit(make(), X, Y)", "no file"),
    "an exit": ("if rank: sys.exit()\nfit(make(), X, Y)", "rank 1 has exited"),
    "in a callback, though the script would catch it": (
        "try: fit(make(), X, Y, callbacks=[lambda *_: 1 / (1 - rank)])\n"
        "except ZeroDivisionError: signal.pause()",
        "rank 1 failed",
    ),
    "Ctrl-C": (
        "fit(make(), X, Y, callbacks=[lambda *_: rank and signal.raise_signal(signal.SIGINT)])",
        "KeyboardInterrupt",
    ),
    "streams that differ": ("fit(make(), [(X + rank, Y)])", "sharded=True"),
    "a layer that trains itself": (
        "fit(make(TextbookDense(normal(7, 7))), X, Y, optimizer=xpnn.SGD(0.1))",
        "add_parameter",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_ends_the_job(script, name):
    code, message = FAILURES[name]
    output = script(code + "\nprint('went on')", succeeds=False)
    assert message in output
    assert "went on" not in output


def test_what_is_refused_is_refused_on_every_rank_and_leaves_the_job_whole(script):
    script("""
        saving = [xpnn.Checkpoint(os.devnull, every_seconds=1)]
        for kind, message, call in [
            (ValueError, "different data", lambda: fit(make(), X + rank, Y)),
            (ValueError, "different data", lambda: fit(make(), X, Y, validation=(X, Y + rank))),
            (ValueError, "agree on epochs", lambda: fit(make(), X, Y, 1 + rank)),
            (ValueError, "optimizer", lambda: fit(make(), X, Y, optimizer=xpnn.SGD(1 + rank))),
            (ValueError, "checkpoints", lambda: fit(make(), X, Y, callbacks=saving * rank)),
            (ValueError, "agree on layers", lambda: fit(make(*[xpnn.LayerNorm(7)] * rank), X, Y)),
            (ValueError, "weights", lambda: fit(make(sharded=True), X, Y, sample_weight=X[:, 0])),
            (ValueError if rank else RuntimeError, "49 rows", lambda: fit(make(), X, Y[rank:])),
        ]:
            with pytest.raises(kind, match=message):
                call()
        net = make()
        fit(net, X, Y, callbacks=[lambda net, _: rank or net.evaluate(X, Y)])
        if rank == 0:
            net.predict(X)
    """)


def test_a_run_of_steps_stays_compiled_with_one_all_reduce_and_a_share_of_the_cores(script):
    script("""
        import joblib
        from xpnn.backend.threads import thread_limit
        from xpnn.distributed.reduction import AllReduce

        net, before, inside = make(), thread_limit(), []
        fit(net, X, Y, callbacks=[lambda *_: inside.append(thread_limit())])
        assert max(inside) == max(1, min(before, joblib.cpu_count() // 2))
        assert thread_limit() == before
        for step in net._current_runner().cache.values():
            assert len(step.plan._segments) == 1
            assert sum(isinstance(op, AllReduce) for op in step.plan.operations) == 1
    """)


def test_ranks_divide_the_cores_with_no_affinity_and_no_blas_to_limit(mpiexec):
    """As on a Mac."""
    code = f"""{WITHOUT_BLAS}
    import joblib, os
    vars(os).pop("sched_getaffinity", None), os.environ.pop("OMP_NUM_THREADS", None)
    joblib.cpu_count = os.cpu_count = lambda: 6
    {START}
    from xpnn.backend.threads import thread_limit

    inside = []
    fit(make(), X, Y, callbacks=[lambda *_: inside.append(thread_limit())])
    assert (inside, thread_limit()) == ([3, 3], 6)
    """
    mpiexec(2, code)


WITH_WORKERS = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import numpy as np
from xpnn import FCLayer, distributed

PLACE = distributed.rank(), distributed.size()
net, x = distributed.Network([FCLayer(2, 2)], "mse", compiled=False), np.eye(2)


def work():
    try:
        net.fit(x, x, 1, verbose=False)
        outcome = "trained"
    except RuntimeError as error:
        outcome = str(error)
    return PLACE, "mpi4py.MPI" in sys.modules, outcome


if __name__ == "__main__":
    # Python 3.14's server imports the script. Earlier ones import only what they are told to.
    multiprocessing.set_forkserver_preload(["__main__", "xpnn.distributed"])
    for method in ("forkserver", "spawn", "fork"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            place, has_mpi, outcome = pool.submit(work).result()
        assert (place, has_mpi) == (PLACE, method == "fork")
        assert ("trained" if PLACE[1] == 1 else "is no rank") in outcome
    net.fit(x, x, 1, verbose=False)
    sys.stdout.write(f"rank {PLACE[0]} is done\\n")
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_workers_import_the_script_without_joining_the_job(mpiexec, tmp_path, ranks):
    (path := tmp_path / "train.py").write_text(WITH_WORKERS)
    output = mpiexec(ranks, path)
    assert all(output.count(f"rank {rank} is done") == 1 for rank in range(ranks))


def test_one_rank_is_a_plain_network(script):
    code = "assert fit(make(), X, Y).loss == fit(dense(xpnn.Network), X, Y).loss"
    script(code, ranks=1)


def test_on_simulated_cards_the_ranks_reduce_through_nccl(script, optional):
    """NCCL is a stand-in that adds up over MPI. It takes the arguments that CuPy's does."""
    optional("cupy"), optional("numba_cuda")
    script("""
        from types import SimpleNamespace
        import numpy as np
        from mpi4py import MPI
        from tests.cuda.model import simulated_card
        from xpnn.runtime import auto

        calls = []

        class Communicator:
            def __init__(self, size, name, number):
                assert (size, name, number) == (2, b"of rank 0", rank)

            def allReduce(self, source, target, count, kind, operation, stream):
                assert (source, kind, operation) == (target, "float32", "sum")
                assert not card.streams[stream].is_capturing
                flat = card.pointer(target, np.dtype(kind))
                MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, flat.elements[flat.start :][:count])
                calls.append(count)

        alone = dense(xpnn.Network, device="cpu", compiled=False)
        expected = fit(alone, X[:9], Y[:9], 1, 5, validation=(X[:3], Y[:3])).curves
        with simulated_card() as card:
            cuda = sys.modules["cupy.cuda"] = sys.modules["cupy"].cuda
            cuda.nccl = SimpleNamespace(
                get_unique_id=lambda: b"of rank %d" % rank,
                NcclCommunicator=Communicator,
                NCCL_FLOAT32="float32",
                NCCL_SUM="sum",
                available=True,
            )

            def device_after_fit(device):
                net = make(device=device)
                try:
                    fit(net, X[:2], Y[:2], 1, 2)
                except xpnn.DeviceError as error:
                    return str(error)
                return net.device

            card.count = 2
            assert (device_after_fit("auto"), card.contexts) == ("cpu", set())  # too little work
            auto.SECONDS_TO_START = 0
            card.count = 1
            assert (device_after_fit("auto"), card.contexts) == ("cpu", set())
            assert "ranks 0 and 1 would share a card" in device_after_fit("cuda")
            card.count, card.contexts, cuda.nccl.available = 2, set(), rank == 0
            assert device_after_fit("auto") == "cpu"
            assert "rank 1 has no NCCL" in device_after_fit("cuda")
            cuda.nccl.available = True
            assert device_after_fit("auto") == f"cuda:{rank}"

            calls.clear()
            net = make(seed=rank, device="cuda")
            curves = fit(net, X[:9], Y[:9], 1, 5, validation=(X[:3], Y[:3])).curves
            assert len(calls) == 2
            np.testing.assert_allclose([*curves.values()], [*expected.values()], atol=1e-5)
            np.testing.assert_allclose(net.predict(X[:2]), alone.predict(X[:2]), atol=1e-5)
            assert card.contexts == {rank}
    """)
