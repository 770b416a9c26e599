"""Memory-mapped arrays that count as too large for memory."""

import json
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, assert_same_weights, fit, mlp, regression, run_python
from xpnn import BaseLayer, FCLayer, Network
from xpnn.data import mapped

X, Y = regression(1003)


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Maps an array, in a world where blocks have a few rows and windows a few blocks."""
    monkeypatch.setattr(mapped, "LARGE_BYTES", 0)
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 400)
    monkeypatch.setattr(mapped, "WINDOW_BLOCKS", 20)

    def store(array, mode="r"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode=mode)

    return store


def columns_of_one_file(store):
    table = store(np.hstack([X, Y]))
    return table[:, :4], table[:, 4:]


@pytest.mark.parametrize(
    "layout",
    [
        lambda store: (store(X), store(Y)),
        lambda store: (np.asarray(store(X)), Y.tolist()),
        lambda store: (X, store(Y)),
        lambda store: (store(np.asfortranarray(X)), Y),
        lambda store: (store(X[::-1])[::-1], store(Y.repeat(2, axis=0))[::2]),
        columns_of_one_file,
    ],
)
def test_unshuffled_it_is_the_array(on_disk, layout):
    x, y = layout(on_disk)
    net, expected = mlp(dropout=0.2), mlp(dropout=0.2)
    options = {"shuffle": False, "sample_weight": np.arange(1003), "metrics": ["r2"]}
    history = fit(net, x, y, validation=(x, y), **options)
    for name, curve in fit(expected, X, Y, validation=(X, Y), **options).curves.items():
        assert_close(history[name], curve, "float32")
    assert_same_weights(net, expected)
    assert_close(net.predict(x), expected.predict(X), "float32")


class Recorder(BaseLayer):
    """Notes the first column of each batch, in training and in validation."""

    def __init__(self):
        self.seen = {True: [], False: []}

    def forward(self, x):
        if (x[:, 1] == 0).all():  # not the probe that learns its shape
            self.seen[self.training].append(x[:, 0].astype(int).tolist())
        return x

    def backward(self, error, lr=None):
        return error


def batches_seen(on_disk, epochs, **options):
    spy = Recorder()
    x = on_disk(np.stack([np.arange(1003.0), np.zeros(1003)], axis=1))
    fit(Network([spy, FCLayer(2, 2)], "mse", seed=0), x, Y, epochs, **options)
    return spy.seen[True], spy.seen[False]


def test_each_epoch_takes_every_row_once_in_whole_and_well_mixed_batches(on_disk):
    batches, _ = batches_seen(on_disk, 2)
    first, second = batches[:63], batches[63:]
    for epoch in (first, second):
        assert [len(batch) for batch in epoch] == [16] * 62 + [11]
        assert_array_equal(np.sort(np.concatenate(epoch)), np.arange(1003))
        # Wholly random rows would have a deviation of 290.
        assert np.mean([np.std(batch) for batch in epoch]) > 240
    assert first != second
    assert batches_seen(on_disk, 1)[0] == first


def test_rows_held_out_are_never_trained_on(on_disk):
    trained, held = map(np.concatenate, batches_seen(on_disk, 1, validation=0.2))
    assert_array_equal(np.sort(np.concatenate([trained, held])), np.arange(1003))
    assert len(held) == pytest.approx(200, abs=10)


def test_weights_keep_a_mean_of_one_in_each_part(on_disk):
    net = Network([FCLayer(4, 2)], "mse", seed=0)
    x, weights = on_disk(np.zeros((1003, 4))), np.arange(1003) ** 3
    history = fit(net, x, Y * 0 + 1, 1, 1003, validation=0.2, sample_weight=weights)
    assert history.loss[0] == pytest.approx(1)
    assert history.val_loss[0] == pytest.approx(net.evaluate(X * 0, Y * 0 + 1))


def test_a_bad_value_is_named_by_its_row_in_the_file_and_leaves_no_trace(on_disk):
    x, net = X.copy(), mlp()
    x[777, 2] = np.inf
    with pytest.raises(ValueError, match="row 777, column 2"):
        fit(net, on_disk(x), Y)
    with pytest.raises(ValueError, match="x has 1003 rows, but y has 1002"):
        fit(net, on_disk(X), Y[1:])
    assert_same_weights(net, mlp())


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_edits_that_are_not_yet_on_disk_survive(on_disk, mode):
    x = on_disk(X, mode)
    x += 1
    fit(mlp(), x, Y)
    assert_array_equal(x, X + 1)


UNDER_A_CAP = """
    import json, os, re, resource
    import numpy as np
    from tests.support import fit, mlp

    def status(file, name):
        return int(re.search(rf"\\b{{name}}:\\s+(\\d+)", open(f"/proc/self/{{file}}").read())[1])

    def batches():
        with open({path!r}, "rb") as file:
            while (rows := np.fromfile(file, np.float32, 256 * 257).reshape(-1, 257)).size:
                yield rows[:, 1:], rows[:, 0]

    make = lambda: mlp(256, 4, loss="cross_entropy")
    fit(make(), *next(batches()), 1, 256)
    with open({path!r}, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forget the peak so far
    resident, read = status("status", "VmRSS"), status("io", "read_bytes")
    cap = 1024 * status("status", "VmData") + {cap}
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    table, net = np.memmap({path!r}, np.float32, "r").reshape(-1, 257), make()
    try:
        np.array(table)
        raise SystemExit("the cap does not hold")
    except MemoryError:
        fit(net, table[:, 1:], table[:, 0], 1, 256, validation=0.05)
    read = status("io", "read_bytes") - read
    accuracy = net.evaluate(batches, metric="accuracy")
    fit(make(), batches, epochs=1)
    print(json.dumps([1024 * (status("status", "VmHWM") - resident), read, accuracy]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_data_five_times_a_memory_cap(tmp_path):
    """The file is sorted by class, so only a shuffle across all of it learns every class."""
    cap, path = 160 << 20, tmp_path / "rows"
    rows = np.random.default_rng(0).standard_normal((1 << 12, 257), np.float32)
    with path.open("wb") as file:
        for label in range(4):
            rows[:, 0], rows[:, 1:5] = label, 4 * np.eye(4)[label]
            for _ in range(50):
                rows.tofile(file)
        file.flush()
        os.fsync(file.fileno())
    size = path.stat().st_size
    try:
        done = run_python(UNDER_A_CAP.format(path=str(path), cap=cap))
    finally:
        path.unlink()
    growth, read, accuracy = json.loads(done.stdout)
    assert size > 5 * cap
    assert growth < cap  # which counts the file's pages too, as the cap does not
    assert read < 1.2 * size
    assert accuracy > 0.99
