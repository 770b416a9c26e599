"""Moving networks and data between devices, and what happens when a GPU cannot be used."""

import copy
import pickle
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import xpnn
from tests.cuda.networks import LAYERS, host_weights
from tests.support import DeclaredDense, TextbookDense, fit, mlp, normal, regression, run_python
from xpnn.backend.cuda import cards
from xpnn.data import placement

X, Y = regression(rows=6)


def assert_alike(net, other):
    assert_allclose(host_weights(net), host_weights(other), atol=1e-5, equal_nan=False)


def on_the_cpu(epochs=2, x=X, **options):
    net = mlp(device="cpu")
    fit(net, x, Y, epochs, 4, **options)
    return net


def test_the_first_weights_are_the_cpus(gpu):
    net = mlp(device="cuda")
    assert (net.device, xpnn.available_devices()[:2]) == ("cuda", ["cpu", "cuda"])
    assert xpnn.get_array_module(net.layers[0].weights) is gpu
    assert_array_equal(host_weights(net), host_weights(mlp(device="cpu")))


def test_moving_keeps_the_optimizers_state(gpu):
    net = mlp(device="cpu")
    for device in ("cpu", "cuda", "cpu"):
        fit(net.to(device), X, Y, 1, 4)
        assert net.device == device
    assert type(net.layers[0].weights) is np.ndarray
    assert_alike(net, on_the_cpu(3))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_answer_is_of_the_inputs_kind(gpu, device):
    net = mlp(device=device)
    fit(net, gpu.asarray(X), gpu.asarray(Y), 2, 4, sample_weight=gpu.ones(6), metrics=["r2"])
    assert_alike(net, on_the_cpu())
    from_host, from_card = net.predict(X), net.predict(gpu.asarray(X))
    assert (type(from_host), type(from_card)) == (np.ndarray, gpu.ndarray)
    assert_allclose(from_host, from_card.get(), atol=1e-6)
    assert net.evaluate(gpu.asarray(X), Y) == pytest.approx(np.mean((from_host - Y) ** 2), rel=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_data_of_any_dtype_and_strides(gpu, dtype):
    x = (3 * abs(normal(4, 6))).astype(dtype)
    net, expected = mlp(device="cuda"), mlp(device="cpu").predict(x.T[::-2])
    assert_allclose(net.predict(x.T[::-2]), expected, atol=1e-5)
    assert_allclose(net.predict(gpu.asarray(x).T[::-2]).get(), expected, atol=1e-5)


def test_data_on_the_card_is_not_copied(card):
    import cupy

    fit(mlp(device="cuda"), cupy.asarray(X), cupy.asarray(Y), 1)
    assert card.copied_bytes == 0
    fit(mlp(device="cuda"), X, Y, 3)
    assert card.copied_bytes == 4 * (X.size + Y.size)


def test_bad_data_on_the_card_is_named(gpu):
    x = X.copy()
    x[4, 1] = np.nan
    with pytest.raises(ValueError, match="row 4, column 1, holds NaN"):
        fit(mlp(device="cuda"), gpu.asarray(x), Y)
    with pytest.raises(ValueError, match="from 0 to 1, but row 2 holds 2"):
        fit(mlp(loss="cross_entropy", device="cuda"), X, gpu.arange(6))


def test_data_that_does_not_fit_is_streamed(gpu, monkeypatch):
    from xpnn.backend.cuda import transfer

    monkeypatch.setattr(placement, "CHUNK_BYTES", 40)
    monkeypatch.setattr(transfer, "free_bytes", lambda: 0)
    monkeypatch.delattr(transfer, "upload")
    x, y = regression(rows=9)
    options = {"validation": 0.2, "sample_weight": np.arange(9), "metrics": ["r2"]}
    nets = mlp(device="cuda"), mlp(device="cpu")
    streamed, whole = (fit(net, x, y, 2, 2, **options) for net in nets)
    assert_alike(*nets)
    for name, curve in whole.curves.items():
        assert_allclose(streamed[name], curve, rtol=1e-4)
    assert_allclose(*(net.predict(x) for net in nets), atol=1e-5)


def test_sparse_rows(gpu):
    x, net = sparse.csr_array(X * (X > 0)), mlp(device="cuda")
    fit(net, x, Y, 2, 4)
    assert_alike(net, on_the_cpu(x=x))


def test_a_loader(gpu, torch):
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    net = mlp(device="cuda")
    fit(net, torch.utils.data.DataLoader(data, batch_size=4), None, 2)
    assert_alike(net, on_the_cpu(shuffle=False))


@pytest.mark.parametrize("kind", [TextbookDense, DeclaredDense])
def test_a_users_layer_runs_on_cupy_if_asked_and_else_on_the_cpu(gpu, kind):
    nets = [
        xpnn.Network([xpnn.FCLayer(4, 3), kind(normal(3, 2))], "mse", device=device, seed=0)
        for device in ("cuda", "auto")
    ]
    for net in nets:
        net.train(X[:2], Y[:2], epochs=2, verbose=False)
    assert [net.device for net in nets] == ["cuda", "cpu"]
    assert_allclose(nets[0].layers[1].weights.get(), nets[1].layers[1].weights, atol=1e-5)
    assert_alike(*nets)


def test_a_users_loss_and_activation(gpu):
    nets = []
    for device in ("cuda", "cpu"):
        net = xpnn.Network(
            [xpnn.FCLayer(4, 2), xpnn.ActivationLayer(np.sin, np.cos)], device=device, seed=0
        )
        net.set_loss(lambda y, p: ((p - y) ** 2).mean(), lambda y, p: 2 * (p - y) / y.size)
        fit(net, X, Y, 1, 4, sample_weight=np.arange(6))
        nets.append(net)
    assert_alike(*nets)


def test_assigning_and_editing_weights(gpu):
    net = mlp(4, 2, device="cuda")
    net.predict(X)
    net.layers[0].weights = np.ones((4, 2))
    net.layers[0].bias[1] = 5
    assert_allclose(net.predict(X), X.sum(axis=1, keepdims=True) + np.array([0, 5]), atol=1e-5)


def test_early_stopping_restores_weights_on_the_card(gpu):
    nets = mlp(device="cuda"), mlp(device="cpu")
    for net in nets:
        history = fit(net, X, Y, 9, optimizer=xpnn.SGD(3), callbacks=[xpnn.EarlyStopping(1)])
        assert len(history.loss) < 9
    assert_alike(*nets)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_alone_on_cupy(gpu, name):
    case = LAYERS[name]
    on_card, on_host = gpu.asarray(case.x), case.x
    nets = case.network("cuda", dtype="float64"), case.network("cpu", dtype="float64")
    for layer, twin in zip(nets[0].layers, nets[1].layers, strict=True):
        if isinstance(layer, xpnn.Dropout):
            continue
        assert_allclose(layer.forward(on_host), twin.forward(on_host), atol=1e-12)
        on_card, on_host = layer.forward(on_card), twin.forward(on_host)
        assert_allclose(on_card.get(), on_host, atol=1e-12)
        assert_allclose(layer.backward(on_card, 0.1).get(), twin.backward(on_host, 0.1), atol=1e-12)
    assert_alike(*nets)


def test_gradients_are_checked_on_the_device_of_x(gpu):
    class Wrong(DeclaredDense):
        def backward(self, output_error, lr=None):
            assert isinstance(output_error, gpu.ndarray)
            return 2 * super().backward(output_error, lr)

    assert xpnn.check_gradients(xpnn.FCLayer(4, 2), gpu.asarray(X))
    with pytest.raises(AssertionError, match="gradient of the input"):
        xpnn.check_gradients(Wrong(normal(4, 2)), gpu.asarray(X))


def test_a_copy_stays_on_the_gpu_and_a_pickle_loads_without_cupy(gpu, tmp_path):
    layers = [xpnn.FCLayer(4, 3), TextbookDense(normal(3, 2))]
    net = xpnn.Network(layers, "mse", device="cuda", seed=0)
    fit(net, X, Y, 1)
    twin = copy.deepcopy(net)
    (tmp_path / "net").write_bytes(pickle.dumps((net, X, Y)))
    losses = [fit(one, X, Y).loss[-1] for one in (net, twin)]
    assert (twin.device, losses[0]) == ("cuda", losses[1])
    code = f"""
        import pickle, sys
        sys.modules["cupy"] = None
        net, x, y = pickle.load(open({str(tmp_path / "net")!r}, "rb"))
        print(net.device, net.fit(x, y, 2, 16, verbose=False).loss[-1])
    """
    device, loss = run_python(code).stdout.split()
    assert (device, float(loss)) == ("cpu", pytest.approx(losses[0], rel=1e-4))


def test_a_checkpoint_from_inside_an_epoch_goes_on_on_either_device(gpu, tmp_path):
    path, saved = tmp_path / "net", []

    class Keeping(xpnn.Checkpoint):
        def save(self, net):
            super().save(net)
            saved.append(path.read_bytes())

    fit(mlp(device="cuda"), X, Y, 1, 4, callbacks=[Keeping(path, every_steps=1)])
    path.write_bytes(saved[0])
    for device in ("cpu", "cuda"):
        net = xpnn.load(path, device=device)
        assert (net.device, net.steps_done) == (device, 1)
        fit(net, X, Y, 2, 4)
        assert_alike(net, on_the_cpu())


def test_no_such_card(gpu):
    with pytest.raises(xpnn.DeviceError, match=r"'cuda:99'.*numbered 0 to"):
        mlp(device="cuda:99")


@pytest.mark.parametrize(
    ("lack", "cure"), [("cupy", "pip install"), ("driver", "no NVIDIA driver")]
)
def test_what_is_missing_is_named_in_one_line(card, monkeypatch, lack, cure):
    with monkeypatch.context() as patch:
        if lack == "cupy":
            patch.setitem(sys.modules, "cupy", None)
        else:
            patch.setattr(cards, "has_driver", lambda: False)
        with pytest.raises(xpnn.DeviceError, match=f"^[^\n]*{cure}[^\n]*$"):
            mlp(device="cuda")
        assert (mlp().device, xpnn.available_devices()) == ("cpu", ["cpu"])


def test_the_real_cupys_complaint_is_passed_on(optional):
    optional("cupy")
    code = """
        import xpnn
        from xpnn.backend.cuda import cards
        cards.has_driver = lambda: True
        print(xpnn.Network().device, cards.fault(0))
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES="").stdout.startswith("cpu CUDA does not start")


def test_a_full_card_says_what_was_needed_and_changes_nothing(card):
    net = mlp(device="cuda")
    fit(net, X, Y, 1, 4)
    room, card.capacity = card.capacity, card.used_bytes + 5000
    with pytest.raises(xpnn.DeviceError, match=r"is full.*allocating [\d,]+ bytes.*batch_size"):
        fit(net, np.tile(X, (50, 1)), np.tile(Y, (50, 1)), 1, 50 * len(X))
    large = mlp(4, 500, 2, device="cpu")
    with pytest.raises(xpnn.DeviceError, match="is full"):
        large.to("cuda")
    assert (large.device, type(large.layers[0].bias)) == ("cpu", np.ndarray)
    card.capacity = room
    fit(net, X, Y, 1, 4)
    assert_alike(net, on_the_cpu())


@pytest.mark.parametrize("fault", ["no compiler", "wrong answer", "later kernel"])
def test_kernels_that_do_not_work_give_one_warning_and_right_results(card, monkeypatch, fault):
    from xpnn.backend.cuda import driver

    def refuse(kernel, capability):
        raise ImportError("No module named numba_cuda")

    if fault == "later kernel":
        mlp(4, 2, device="cuda").predict(X)
    if fault == "wrong answer":
        card.run_kernel = lambda *launch: None
    else:
        monkeypatch.setattr(driver, "machine_code", refuse)
    net = mlp(device="cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(net, X, Y, 2, 4)
        net.predict(X)
    (warning,) = caught
    assert ("wrong answer" if fault == "wrong answer" else "numba_cuda") in str(warning.message)
    assert_alike(net, on_the_cpu())
