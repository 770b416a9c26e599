"""Checkpoints, and going on from them."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpnn
from tests.support import Spy, TextbookDense, assert_same_weights, fit, mlp, normal, regression
from xpnn import SGD, Adam, BatchNorm, Callback, Checkpoint, CosineDecay, EarlyStopping

X, Y = regression()  # four batches of 16, the last one short


def network():
    net = mlp(dropout=0.2)
    net.layers.insert(1, BatchNorm(7))
    return net


class Archive(Checkpoint):
    """Keeps every file that a kill could have left."""

    def __init__(self, folder, **options):
        super().__init__(folder / "net", **options)
        self.copies = []

    def save(self, net):
        super().save(net)
        self.copies.append(shutil.copy(self.path, f"{self.path}.{len(self.copies)}"))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [4, 8, 12, 12]),
        ({"every_steps": 3}, [3, 6, 9, 12, 12]),
        ({"every_steps": 8}, [8, 12]),
        ({"every_seconds": 1e-9}, [3, 4, 7, 8, 11, 12, 12]),
        ({"every_seconds": 1e9}, [12]),
    ],
)
def test_when_it_saves_and_that_each_file_goes_on_to_the_same_bits(options, steps, tmp_path):
    unbroken, net, archive = network(), network(), Archive(tmp_path, **options)
    optimizer = Adam(CosineDecay(0.1, 7))  # spent before the end, and not to begin again
    losses = fit(unbroken, X, Y, 3, optimizer=optimizer).loss
    fit(net, X, Y, 3, optimizer=optimizer, callbacks=[archive])
    assert_same_weights(net, unbroken)
    assert [xpnn.load(path).steps_done for path in archive.copies] == steps
    for path, step in zip(archive.copies, steps, strict=True):
        by_goal, by_count = xpnn.load(path), xpnn.load(path)
        assert by_goal.epochs_done == step // 4
        assert fit(by_goal, X, Y, 10, until_epoch=3).loss == pytest.approx(losses, rel=1e-14)
        assert_same_weights(by_goal, unbroken)
        if left := 3 - by_count.epochs_done:
            assert len(fit(by_count, X, Y, left, optimizer=optimizer).loss) == left
            assert_same_weights(by_count, unbroken)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("every_steps", [None, 3])
@pytest.mark.parametrize("own_layer", [False, True])
def test_early_stopping_ends_the_same_from_any_checkpoint(own_layer, every_steps, order, tmp_path):
    def run(net, checkpoint):
        stopper = EarlyStopping(3)
        options = {"validation": (X, Y / 3), "callbacks": [stopper, checkpoint][::order]}
        history = fit(net, X, Y, 10, until_epoch=99, optimizer=SGD(0.03), **options)
        return len(history.loss), history.val_loss, stopper.best_epoch, net.predict(X).tolist()

    net, archive = mlp(4, 2), Archive(tmp_path, every_steps=every_steps)
    net.layers[0].weights = normal(4, 2) / 100
    if own_layer:
        net.layers[0] = TextbookDense(net.layers[0].weights)
    expected = run(net, archive)
    assert 1 < expected[2] == expected[0] - 3
    for path in archive.copies:
        for _ in range(2):  # the second time, the run is over
            assert run(xpnn.load(path, custom=[TextbookDense]), Checkpoint(path)) == expected


def test_a_callbacks_own_state_is_given_back_only_to_the_same_unfinished_task(tmp_path):
    class Counter(Callback):
        count = 0

        def on_epoch_end(self, net, history):
            self.count += 1

        def get_state(self):
            return {"count": self.count}

        def set_state(self, net, state):
            self.count = state["count"]

    archive = Archive(tmp_path)
    fit(mlp(), X, Y, 3, callbacks=[archive, Counter()])
    for copy, rows, count in ((1, 50, 3), (1, 20, 1), (-1, 50, 1)):
        fit(xpnn.load(archive.copies[copy]), X[:rows], Y[:rows], 1, callbacks=[c := Counter()])
        assert c.count == count


BATCHES = [(X[start : start + 10], Y[start : start + 10]) for start in range(0, 50, 10)]


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        (lambda: iter(BATCHES), 20),
        (lambda: iter(BATCHES[:2]), 20),
        (iter(BATCHES), 50),
        (BATCHES[:4], 40),
    ],
    ids=["the same", "shorter", "one pass", "other"],
)
def test_batches_are_skipped_only_in_a_source_that_may_be_the_same(source, rows, tmp_path):
    archive = Archive(tmp_path, every_steps=3)
    fit(mlp(), lambda: iter(BATCHES), None, 1, callbacks=[archive])
    net = xpnn.load(archive.copies[0])
    net.layers.insert(0, spy := Spy())
    fit(net, source, None, 1)
    assert (sum(map(len, spy.inputs)), net.epochs_done) == (rows, 1)


def test_until_epoch_counts_over_calls(capsys):
    net, unbroken = mlp(), mlp()
    losses = fit(unbroken, X, Y, 5).loss
    for goal in (2, 5, 5, 3):
        history = net.fit(X, Y, batch_size=16, until_epoch=goal)
    assert (history.loss, net.epochs_done) == (losses, 5)
    counts = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert counts == ["1/2", "2/2", "3/5", "4/5", "5/5"]
    with pytest.raises(ValueError, match="not both"):
        net.fit(X, Y, 3, until_epoch=9)


def test_a_bad_path_or_layer_fails_before_training(tmp_path):
    net = mlp()
    for path in (tmp_path / "absent" / "net", tmp_path):
        with pytest.raises(OSError, match=path.name):
            fit(net, X, Y, callbacks=[Checkpoint(path)])
    net.layers.append(spy := Spy())
    spy.rows = iter(X)
    with pytest.raises(TypeError, match=r"layers\.3\.rows"):
        fit(net, X, Y, callbacks=[Checkpoint(tmp_path / "net")])
    assert (net.steps_done, os.listdir(tmp_path)) == (0, [])


def test_a_failed_checkpoint_costs_no_training(tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    net, unbroken = network(), network()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        fit(net, X, Y, callbacks=[Checkpoint(tmp_path / "net", every_steps=6)])
    assert net.steps_done == 6
    fit(net, X, Y, 1), fit(unbroken, X, Y, 2)
    assert_same_weights(net, unbroken)


def test_a_diverged_network_never_replaces_a_checkpoint(tmp_path):
    net, optimizer = mlp(), SGD(lambda step: 0.01 if step < 5 else 1e38)
    with pytest.raises(xpnn.DivergenceError):
        fit(net, X, 1e3 * Y, optimizer=optimizer, callbacks=[Archive(tmp_path, every_steps=1)])
    saved = xpnn.load(tmp_path / "net")
    assert saved.steps_done == 5
    assert np.isfinite(saved.predict(X)).all()


def test_saving_in_fit_works_from_a_callback_and_is_refused_elsewhere(tmp_path):
    def save(net, history):
        net.save(tmp_path / "net")
        with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="middle of fit"):
            pool.submit(net.save, tmp_path / "net").result()

    net = mlp()
    fit(net, X, Y, callbacks=[save])
    assert_same_weights(xpnn.load(tmp_path / "net"), net)
    with pytest.raises(RuntimeError, match="middle of fit"):
        fit(net, X, Y, optimizer=SGD(lambda step: net.save(tmp_path / "net")))


def test_checkpoints_do_not_make_steps_be_recorded_again(tmp_path):
    seen = []
    note = lambda net, history: seen.append(set(net._current_runner().cache.values()))  # noqa: E731
    fit(mlp(), X, Y, 3, callbacks=[Checkpoint(tmp_path / "net"), note])
    assert seen[0] == seen[2]
