"""What a process is like after xpnn has worked in it."""

import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc, or use glibc")

START = """
    import numpy as np
    from tests.support import fit, in_parts, mlp, regression

    x, y = regression(600)
"""


def test_an_idle_process_has_no_thread_of_xpnns_and_uses_no_cpu():
    code = f"""{START}
    import os, threading, time

    with in_parts(3):
        fit(mlp(), x, y)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    start = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - start < 0.01
    assert len(os.listdir("/proc/self/task")) == 1
    """
    run_python(code, OPENBLAS_NUM_THREADS=1)


def test_it_exits_though_a_daemon_thread_is_training():
    run_python(f"""{START}
    import signal, threading

    def endless(net):
        fit(net, x, y, 10**9, 1, callbacks=[lambda *_: begun.set()])

    with in_parts(2):
        net, begun = mlp(), threading.Event()
        fit(net, x, y, 1, 1)
        threading.Thread(target=endless, args=[net], daemon=True).start()
        fit(mlp(), x, y, 5)
        begun.wait()
    signal.alarm(30)
    """)


def test_settings_are_left_as_found():
    code = f"""{START}
    import ctypes, ctypes.util, logging, os, pickle, random, signal, sys
    import numpy.ma  # NumPy 2.0 cannot load this in another rounding mode
    import pytest, threadpoolctl, xpnn

    libm = ctypes.CDLL(ctypes.util.find_library("m"))

    def float_mode():
        mode = ctypes.create_string_buffer(16)
        assert libm.fegetmode(mode) == 0
        mode[4] = mode.raw[4] & 0xC0  # on x86 these bits only note what has happened
        return mode.raw

    def settings():
        return (
            float_mode(),
            np.geterr(),
            [pool for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]],
            os.sched_getaffinity(0),
            {{name: value for name, value in os.environ.items() if "THREADS" in name}},
            [signal.getsignal(number) for number in signal.valid_signals()],
            pickle.dumps((random.getstate(), np.random.get_state())),
            sys.getswitchinterval(),
            list(logging.getLogger().handlers),
        )

    assert libm.fesetround(0x800 if os.uname().machine == "x86_64" else 0x400000) == 0
    np.seterr(over="raise")
    threadpoolctl.threadpool_limits(3)
    before, net = settings(), mlp(dropout=0.1)
    with in_parts(2):
        fit(net, x, y, validation=0.1)
        with pytest.raises(xpnn.DivergenceError):
            fit(net, x, 1e15 * y, optimizer=xpnn.SGD(1e6))
    net.predict(x)
    assert settings() == before
    """
    run_python(code)


def test_memory_stays_flat_over_thousands_of_calls_with_changing_shapes():
    run_python(f"""{START}
    import gc, os, sys

    net, random = mlp(4, 256, 2, dropout=0.1), np.random.default_rng(0)

    def usage_after(rounds):
        for rows, batch_size in random.integers(1, 600, (rounds, 2)).tolist():
            fit(net, x[:rows], y[:rows], 1, batch_size)
            net.predict(x[:batch_size])
        gc.collect()
        pages = int(open("/proc/self/statm").read().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()

    for rows in [*range(1, 50)] * 3:  # fill the store of shapes that are asked for often
        net.predict(x[:rows])
    (resident, objects), (later_resident, later_objects) = usage_after(200), usage_after(1000)
    assert later_resident - resident < 30e6  # each of its recordings takes about 2 MB
    assert later_objects - objects < 3000
    """)
