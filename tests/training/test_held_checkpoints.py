"""Checkpoints that another program has open, which on Windows cannot be replaced."""

import os
import threading
import warnings
from unittest import mock

import pytest

import xpnn
from tests.support import assert_same_weights, fit, held_open, mlp, regression
from xpnn import Checkpoint
from xpnn.io import disk

X, Y = regression()
STEPS = 4
"""In an epoch."""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS_TO_WAIT", 0.01)
    mlp().save(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("every_steps", [None, 2])
def test_training_goes_on_and_the_warning_says_where_the_checkpoint_is(path, every_steps):
    net, pending = mlp(), f"{path}.pending"
    with held_open(path), pytest.warns(UserWarning, match="older checkpoint") as caught:
        fit(net, X, Y, 5, callbacks=[Checkpoint(path, every_steps=every_steps)])
    first, last = (str(warning.message) for warning in caught)
    assert f"step {every_steps or STEPS}," in first
    assert f"step {5 * STEPS}," in last
    assert last.endswith(pending)
    assert xpnn.load(path).steps_done == 0
    assert_same_weights(xpnn.load(pending), net)


def test_the_path_is_used_again_once_it_is_free(path):
    net, seen = mlp(), []

    def look(net, history):
        seen.append({file.name: xpnn.load(file).epochs_done for file in path.parent.iterdir()})
        if net.epochs_done == 2:
            reader.close()

    with held_open(path) as reader, pytest.warns(UserWarning, match="older checkpoint") as caught:
        fit(net, X, Y, 3, callbacks=[Checkpoint(path), look])
    assert len(caught) == 1
    assert seen == [{"run": 0, "run.pending": 1}, {"run": 0, "run.pending": 2}, {"run": 3}]


def test_a_reader_that_stays_is_not_waited_for_at_every_save(path):
    with (
        held_open(path),
        pytest.warns(UserWarning, match="older checkpoint"),
        mock.patch.object(disk, "once_free", wraps=disk.once_free) as rename,
    ):
        fit(mlp(), X, Y, 3, callbacks=[Checkpoint(path)])
    assert [call.kwargs["wait"] for call in rename.call_args_list[::2]] == [1, 0, 0, 1]


def test_a_checkpoint_with_nowhere_to_go_is_reported(path):
    mlp().save(pending := f"{path}.pending")
    net = mlp()
    with held_open(path), held_open(pending), pytest.warns(UserWarning, match="8 is not saved"):
        fit(net, X, Y, 2, callbacks=[Checkpoint(path, every_steps=100)])
    assert net.epochs_done == 2


def test_a_thread_that_keeps_loading_it_stops_nothing(path, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS_TO_WAIT", 600)
    net, done, loaded = mlp(), threading.Event(), []

    def watch():
        while not loaded or not done.wait(0.005):
            try:
                loaded.append(xpnn.load(path).steps_done)
            except Exception as error:
                loaded.append(error)

    (watcher := threading.Thread(target=watch)).start()
    try:
        with warnings.catch_warnings(action="error"):
            fit(net, X, Y, 10, callbacks=[Checkpoint(path, every_steps=1)])
    finally:
        done.set()
        watcher.join()
    assert not [answer for answer in loaded if isinstance(answer, Exception)]
    assert loaded == sorted(loaded)
    assert_same_weights(xpnn.load(path), net)
    assert os.listdir(path.parent) == ["run"]
