"""`Embedding(sparse=True)` updates only the rows that a step has used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import Holder
from xpnn import SGD, Adam, AdamW, BaseLayer, Embedding, FCLayer, Flatten, Muon, Network, RMSprop
from xpnn.backend.cpu import segment
from xpnn.training import snapshots

WIDTH, BATCH = 5, 8
LISTED, COUNTED = 400, 30  # a batch's rows are listed in the first, and the second is gone through


class Towers(BaseLayer):
    """One table is used once, and the other twice."""

    def __init__(self, count):
        self.users = Embedding(count, WIDTH, sparse=True)
        self.items = Embedding(count, WIDTH, sparse=True)

    def forward(self, x):
        gap = self.items(x[:, 1]) - self.items(x[:, 2])
        return (self.users(x[:, 0]) * gap).sum(-1)


def plain(count, **options):
    layers = [Embedding(count, WIDTH, sparse=True), Flatten(), FCLayer(3 * WIDTH, 1)]
    return Network(layers, "mse", dtype="float64", seed=0, device="cpu", **options)


def towers(count, **options):
    return Network([Towers(count)], "mse", dtype="float64", seed=0, device="cpu", **options)


def data(count, rows=5 * BATCH):
    """Ids repeat within a batch, come back after a gap, and include both ends of the table."""
    random = np.random.default_rng(0)
    return random.choice(np.linspace(0, count - 1, 25).astype(int), (rows, 3)), random.random(rows)


def fit(net, x, y, epochs=1, **options):
    return net.fit(x, y, epochs, BATCH, verbose=False, **{"shuffle": False, **options})


def arrays(net):
    state = net._state
    return [one.copy() for p in state.slots for one in (p.value, *state.slots[p])]


def assert_same(net, expected):
    for found, wanted in zip(arrays(net), expected, strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.parametrize("count", [LISTED, COUNTED])
@pytest.mark.parametrize("make", [plain, towers])
@pytest.mark.parametrize("how", ["fit", "step", "reference", "threads"])
def test_it_is_pytorchs_sparse_adam(torch, monkeypatch, make, count, how):
    if how == "threads":
        monkeypatch.setattr(segment, "WORK_FOR_TWO_THREADS", 1)
    net, (x, y) = make(count, compiled=how != "reference"), data(count)
    parameters = net._current_runner().model.parameters
    twins = [torch.tensor(p.value, requires_grad=True) for p in parameters]
    tables, others = (twins, []) if make is towers else (twins[:1], twins[1:])
    optimizers = [torch.optim.SparseAdam(tables, 0.1, eps=1e-3)]
    optimizers += [torch.optim.Adam(others, 0.1, eps=1e-3)] if others else []
    batches, adam = [slice(at, at + BATCH) for at in range(0, len(y), BATCH)], Adam(0.1, eps=1e-3)

    def rows(table, ids):
        return torch.nn.functional.embedding(ids, tables[table], sparse=True)

    for some in batches:
        ids = torch.tensor(x[some])
        if make is towers:
            output = (rows(0, ids[:, 0]) * (rows(1, ids[:, 1]) - rows(1, ids[:, 2]))).sum(-1)
        else:
            output = (rows(0, ids).flatten(1) @ others[0] + others[1])[:, 0]
        ((output - torch.tensor(y[some])) ** 2).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if how == "step":
            net.step(x[some], y[some], adam)
    if how != "step":
        fit(net, x, y, optimizer=adam)
    for parameter, twin in zip(parameters, twins, strict=True):
        assert_allclose(parameter.value, twin.detach().numpy(), atol=1e-12)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.1, 0.9, l2=0.1, clip_norm=0.5),
        RMSprop(),
        AdamW(0.1, 0.5, eps=1e-30),
        Muon(0.1, adamw_eps=1e-30),
    ],
    ids=["sgd", "rmsprop", "adamw", "muon"],
)
@pytest.mark.parametrize("count", [LISTED, COUNTED])
def test_used_rows_move_as_dense_ones_do_and_the_others_rest(optimizer, count):
    (x, y), lazy, dense = data(count), plain(count), plain(count)
    dense.layers[0].sparse = False
    for net in (lazy, dense):
        for _ in range(2):
            net.step(x[:BATCH], y[:BATCH], optimizer)
    used = np.unique(x[:BATCH])
    assert_allclose(lazy.layers[0].weights[used], dense.layers[0].weights[used], atol=1e-12)
    before, unused = arrays(lazy), np.setdiff1d(np.arange(count), x[-BATCH:])
    lazy.step(x[-BATCH:], y[-BATCH:])
    assert np.isin(used, unused).any()
    for old, new in zip(before, arrays(lazy), strict=True):
        if len(old) == count:
            assert_array_equal(new[unused], old[unused])


@pytest.mark.parametrize("make", [plain, towers])
def test_nothing_in_a_fit_is_as_large_as_the_table(make, monkeypatch):
    net, (x, y), copied = make(5000), data(5000), []
    copies = snapshots._Arrays.copies
    monkeypatch.setattr(snapshots._Arrays, "copies", lambda *a: copied.extend(c := copies(*a)) or c)
    fit(net, x, y, epochs=2, optimizer=AdamW(clip_norm=1, l2=0.1))
    (call,) = net._current_runner().cache.values()
    assert max(call.nbytes, sum(one.nbytes for one in copied)) < 5000 * WIDTH * 8 / 10


@pytest.mark.parametrize(("count", "compiled"), [(LISTED, True), (COUNTED, True), (LISTED, False)])
def test_an_update_that_overflows_is_undone(count, compiled):
    net, (x, y) = towers(count, compiled=compiled), data(count)
    fit(net, x, y, optimizer=SGD(0.01, 0.9))
    before = arrays(net)
    spike = SGD(lambda step: 1e308 if step == 4 else 1e-9, 0.9)  # too late for any loss to tell
    with pytest.raises(xpnn.DivergenceError):
        fit(net, x, 1e3 * y, optimizer=spike)
    assert_same(net, before)


def test_ctrl_c_goes_back_to_the_latest_snapshot_and_a_file_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_SECONDS_BETWEEN_SNAPSHOTS", 0)
    monkeypatch.setattr(snapshots, "_TIME_FOR_SNAPSHOTS", 1e9)
    (x, y), whole, cut = data(LISTED), plain(LISTED), plain(LISTED)
    fit(whole, x, y, 2, shuffle=True)
    runner = cut._current_runner()
    take_steps = runner._take_steps

    def interrupted(call, indices):
        first = take_steps(call, indices)
        if cut.steps_done == 8:
            raise KeyboardInterrupt
        return first

    monkeypatch.setattr(runner, "_take_steps", interrupted)
    every_step = xpnn.Checkpoint(tmp_path / "unused", every_steps=1)
    with pytest.raises(KeyboardInterrupt):
        fit(cut, x, y, 2, shuffle=True, callbacks=[every_step])
    assert cut.steps_done == 7
    cut.save(tmp_path / "net")
    loaded = xpnn.load(tmp_path / "net", device="cpu")
    fit(loaded, x, y, shuffle=True)
    assert_same(loaded, arrays(whole))


class Tied(BaseLayer):
    def __init__(self, sparse):
        self.table = Embedding(LISTED, WIDTH, sparse=sparse)

    def forward(self, x):
        return self.table(x).mean(1) @ self.table.weights.T


def test_a_table_that_is_also_multiplied_has_every_row_used():
    x, nets = data(LISTED)[0], []
    for sparse in (True, False):
        nets.append(Network([Tied(sparse)], "cross_entropy", dtype="float64", seed=0, device="cpu"))
        fit(nets[-1], x, x[:, 0], optimizer=SGD(0.1, 0.9))
    assert_allclose(*(net.layers[0].table.weights for net in nets), atol=1e-12)


@pytest.mark.parametrize("make", [plain, towers])
@pytest.mark.parametrize("bad", [LISTED, -1, 2**24 + 1])
def test_a_step_on_a_bad_id_is_refused_and_changes_nothing(make, bad):
    net, (x, y) = make(LISTED), data(LISTED, BATCH)
    for _ in range(5):
        net.step(x, y)
    before, x[3, 1] = arrays(net), bad
    with pytest.raises(ValueError, match=f"from 0 to {LISTED - 1}"):
        net.step(x, y)
    assert_same(net, before)


def test_muon_cannot_be_given_it_as_a_matrix():
    with pytest.raises(ValueError, match="sparse=True"):
        fit(plain(LISTED), *data(LISTED), optimizer=Muon(matrices=["*.weights"]))


class Hashing(BaseLayer):
    def __init__(self):
        self.table = Embedding(LISTED, WIDTH, sparse=True)

    def forward(self, x):
        return self.table(x[:, 0] % LISTED)


def test_an_id_that_float32_would_round_is_refused_and_float64_takes_it():
    ids = np.array([[2**24 + 1], [2**24 - 1]])
    narrow, wide = (Network([Hashing()], dtype=d, device="cpu") for d in ("float32", "float64"))
    for net, some in ((wide, ids), (narrow, ids[1:])):
        assert_array_equal(net.predict(some), net.layers[0].table.weights[some[:, 0] % LISTED])
    with pytest.raises(ValueError, match="float64"):
        narrow.predict(ids)


def hashing(count):
    return Network([Hashing(), FCLayer(WIDTH, 1)], "mse", dtype="float64", device="cpu")


@pytest.mark.parametrize("make", [plain, towers, hashing])
def test_it_exports_to_onnx(optional, make, tmp_path):
    net, (x, y) = make(LISTED), data(LISTED)
    fit(net, x, y)
    net.export_onnx(tmp_path / "net.onnx")
    session = optional("onnxruntime").InferenceSession(tmp_path / "net.onnx")
    given = x if "int" in session.get_inputs()[0].type else x.astype(float)
    assert_allclose(session.run(None, {"input": given})[0], net.predict(x), atol=1e-12)


def test_it_is_lazy_inside_a_layer_with_its_own_backward():
    (x, y), tables = data(LISTED), []
    for hold in (lambda table: table, lambda table: Holder([table])):
        table, head = Embedding(LISTED, WIDTH, sparse=True), FCLayer(3 * WIDTH, 1)
        table.weights, head.weights = 0.5, 0.1
        net = Network([hold(table), Flatten(), head], "mse", dtype="float64", device="cpu")
        fit(net, x, y, optimizer=AdamW(0.1, 0.5))
        tables.append(table.weights)
    assert_allclose(*tables, atol=1e-12)
    assert (tables[0][1:16] == 0.5).all()


def test_with_padding_it_descends_as_a_dense_table_does():
    x, tables = data(LISTED)[0], []
    for sparse in (True, False):
        layers = [Embedding(LISTED, WIDTH, padding=0, sparse=sparse), FCLayer(WIDTH, 3)]
        net = Network(layers, "cross_entropy", dtype="float64", seed=0, device="cpu")
        for _ in range(5):
            net.step(x[:BATCH], x[:BATCH] % 3, SGD(0.1))
        tables.append(layers[0].weights)
    assert_allclose(*tables, atol=1e-12)
