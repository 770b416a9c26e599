"""Real processes that are killed, interrupted or out of disk, and errors in users' code."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import ROOT, Spy, assert_same_weights, fit, in_parts, mlp, regression
from xpnn import Adam, BatchNorm, Checkpoint, CosineDecay, EarlyStopping
from xpnn.training import snapshots

PATIENCE = 120
"""Seconds after which a process counts as hung. Kernels may have to be compiled."""


def network(width=7, **options):
    net = mlp(4, width, width, 2, dropout=0.2, **options)
    net.layers.insert(1, BatchNorm(width))
    return net


def job(path, *callbacks):
    """The script of the manual, which can be run again and again."""
    net = xpnn.load(path) if os.path.exists(path) else network()
    return net, net.fit(
        *regression(400),
        batch_size=16,
        until_epoch=12,
        optimizer=Adam(CosineDecay(0.05, 240)),
        validation=0.2,
        callbacks=[EarlyStopping(8), Checkpoint(path, every_steps=3), *callbacks],
        verbose=False,
    )


@contextlib.contextmanager
def child(code, *arguments):
    code = f"from tests.training.test_signals import *\n{textwrap.dedent(code)}"
    command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process):
    (watchdog := threading.Timer(PATIENCE, process.kill)).start()
    try:
        line = process.stdout.readline()
    finally:
        watchdog.cancel()
    assert line, "the process hung, or ended early"
    return line.decode().strip()


def hear_ctrl_c():
    """In the child. Windows sends Ctrl-C only to a whole console, so there it comes by pipe."""

    def relay():
        while os.read(0, 1):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.name == "nt":
        threading.Thread(target=relay, daemon=True).start()


def press_ctrl_c(process):
    if os.name == "nt":
        process.stdin.write(b"c")
    else:
        process.send_signal(signal.SIGINT)


def test_killed_again_and_again_it_ends_with_the_same_bits(tmp_path):
    unbroken, history = job(tmp_path / "unbroken")
    steps = []
    for delay in (0, 0.002, 0.005):
        code = "job(sys.argv[1], lambda net, history: print('epoch')); time.sleep(PATIENCE)"
        with child(code, tmp_path / "net") as process:
            assert [next_line(process), next_line(process)] == ["epoch"] * 2
            time.sleep(delay)
        assert process.returncode == (1 if os.name == "nt" else -signal.SIGKILL)
        steps.append(xpnn.load(tmp_path / "net").steps_done)
        if steps[-1] > unbroken.steps_done - 60:  # a busy machine was late with the signal
            break
    assert steps == sorted(set(steps))
    net, resumed = job(tmp_path / "net")
    assert_same_weights(net, unbroken)
    assert resumed.curves == history.curves
    assert sorted(os.listdir(tmp_path)) == ["net", "unbroken"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no RLIMIT_FSIZE")
def test_a_disk_that_fills_leaves_the_last_checkpoint_whole(tmp_path):
    unbroken, _ = job(tmp_path / "unbroken")
    code = """
        import resource
        try:
            job(sys.argv[1], lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
        except OSError as error:
            print(error)
    """
    with child(code, tmp_path / "net") as process:
        message = next_line(process)
    assert "an earlier file is unchanged" in message
    assert message.endswith("/net'")
    assert sorted(os.listdir(tmp_path)) == ["net", "unbroken"]
    assert xpnn.load(tmp_path / "net").steps_done == 18
    assert_same_weights(job(tmp_path / "net")[0], unbroken)


def no_worker_is_left():
    for thread in threading.enumerate():
        if thread.name == "xpnn":
            thread.join(PATIENCE)
    return all(thread.name != "xpnn" for thread in threading.enumerate())


def first_steps(net, x, y, steps, batch_size):
    """Train on just the rows that an unshuffled epoch begins with."""
    rows = slice(steps * batch_size)
    fit(net, x[rows], y[rows], 1, batch_size, shuffle=False)
    return net


@pytest.mark.parametrize("layer", ["", "Spy"])
def test_ctrl_c_ends_a_long_epoch_and_a_long_prediction(layer, tmp_path):
    code = """
        net, (x, y) = network(512), regression(1_000_000)
        net.layers += [Spy()] if sys.argv[2] else []
        fit(network(512), x[:128], y[:128], 1, 64), network(512).predict(x[:999])

        def rate(step):
            if step > 0 and net.steps_done == step:
                print("training", flush=True)
            return 1e-3

        snapshots._SECONDS_BETWEEN_SNAPSHOTS, snapshots._TIME_FOR_SNAPSHOTS = 0, 1
        hear_ctrl_c()
        try:
            fit(net, x, y, 1, 64, shuffle=False, optimizer=Adam(rate))
        except KeyboardInterrupt:
            net.save(sys.argv[1], training_state=not sys.argv[2])
            print("stopped", net.steps_done)
        try:
            net.predict(x[:999])
            print("predicting")
            while True:
                net.predict(x)
        except KeyboardInterrupt:
            print(np.isfinite(net.predict(x[:3])).all(), no_worker_is_left())
    """
    with child(code, tmp_path / "net", layer) as process:
        assert next_line(process) == "training"
        press_ctrl_c(process)
        while (line := next_line(process)) == "training":
            pass
        assert next_line(process) == "predicting"
        time.sleep(0.05)
        press_ctrl_c(process)
        assert next_line(process) == "True True"
        assert process.wait(PATIENCE) == 0
    steps = int(line.removeprefix("stopped"))
    assert 0 < steps < 1_000_000 / 64 / 4
    twin = network(512)
    twin.layers += [Spy()] if layer else []
    first_steps(twin, *regression(1_000_000), steps, 64)
    assert_same_weights(xpnn.load(tmp_path / "net", custom=[Spy]), twin)


def interrupt_at(countdown):
    """Python hears a signal as a function starts, or as a built-in one returns. Fail the nth."""

    def profile(frame, event, argument):
        files = ("loop.py", "runner.py", "compiled.py", "plan.py", "state.py", "program.py")
        files += "snapshots.py", "update.py"
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files):
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # which may be closing
            countdown[0] -= not is_generator
            if countdown[0] == 0:
                raise KeyboardInterrupt

    return profile


@pytest.mark.parametrize("compiled", [True, False])
def test_ctrl_c_at_any_moment_leaves_a_network_that_goes_on_to_the_same_bits(compiled, monkeypatch):
    monkeypatch.setattr(snapshots, "_SECONDS_BETWEEN_SNAPSHOTS", 0)
    monkeypatch.setattr(snapshots, "_TIME_FOR_SNAPSHOTS", np.inf)
    (x, y), net, seen = regression(24), network(compiled=compiled), set()
    fit(net, x, y, 1)
    for number in range(1, 10_000, 2 if compiled else 7):
        goal, countdown = net.epochs_done + 2, [number]
        sys.setprofile(interrupt_at(countdown))
        with contextlib.suppress(KeyboardInterrupt):
            fit(net, x, y, 2)
        sys.setprofile(None)
        assert net.steps_done // 2 in (net.epochs_done, net.epochs_done + 1)
        seen.add(2 * goal - net.steps_done)
        fit(net, x, y, 10, until_epoch=goal)
        if countdown[0] > 0:
            break
    assert seen == {0, 1, 2, 3, 4}
    unbroken = network(compiled=compiled)
    fit(unbroken, x, y, goal)
    assert_same_weights(net, unbroken)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("where", ["forward", "backward", "callback"])
def test_an_error_in_users_code_leaves_a_network_that_goes_on(where, error):
    class Fragile(xpnn.BaseLayer):
        armed = False

        def check(self, place):
            self.calls += self.armed and place == where
            if self.calls == (2 if where == "callback" else 7):
                self.calls += 1
                raise error

        def forward(self, x):
            self.check("forward")
            return x

        def backward(self, output_error, lr):
            self.check("backward")
            return output_error

    (x, y), nets = regression(), [network(), network()]
    for net in nets:
        net.layers.insert(4, Fragile())
        net.layers[4].calls = 0
    with in_parts(2):
        fit(nets[1], x, y, 3)
        net, layer = nets[0], nets[0].layers[4]
        layer.armed = True
        with pytest.raises(error):
            fit(net, x, y, 3, callbacks=[lambda *_: layer.check("callback")])
        assert no_worker_is_left()
        assert net.epochs_done == (2 if where == "callback" else 1)
        fit(net, x, y, 3 - net.epochs_done)
        assert_array_equal(net.predict(x), nets[1].predict(x))
