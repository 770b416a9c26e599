"""What passes is not remembered, and what users hand over is taken however it comes."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier, is_regressor

import xpnn
from tests.cuda.model import blas, runtime
from tests.cuda.networks import host_weights
from tests.support import fit, mlp, normal, regression
from xpnn.backend.cuda import cards
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import Workload

X, Y = regression(rows=6)


@pytest.mark.parametrize(
    "call",
    [
        lambda cupy, x: cupy.mean(1.5),
        lambda cupy, x: cupy.sum([1, 2]),
        lambda cupy, x: x + [1, 2],  # noqa: RUF005
        lambda cupy, x: x.max(initial=0),
        lambda cupy, x: np.add(x, 1, where=x > 0),
        lambda cupy, x: x.argsort(kind="quicksort"),
        lambda cupy, x: x.__setitem__(slice(None), [1, 2]),
    ],
)
def test_the_model_refuses_what_cupy_refuses(gpu, call):
    with pytest.raises((AttributeError, TypeError, ValueError)):
        call(gpu, gpu.ones(2))


@pytest.mark.parametrize("weights", [None, np.arange(6)], ids=["plain", "weighted"])
@pytest.mark.parametrize("form", [float, np.float32, lambda v: [float(v)]], ids=range(3))
def test_a_users_code_may_answer_on_the_host(gpu, form, weights):
    def on_host(array):
        return array if isinstance(array, np.ndarray) else array.get()

    nets = []
    for device in ("cuda", "cpu"):
        activation = xpnn.ActivationLayer(
            lambda x: np.sin(on_host(x)), lambda x: np.cos(on_host(x)).tolist()
        )
        net = xpnn.Network([xpnn.FCLayer(4, 2), activation], device=device, seed=0)
        net.set_loss(
            lambda y, p: form(float(((p - y) ** 2).mean())), lambda y, p: on_host(p - y) / y.size
        )
        nets.append((net, fit(net, X, Y, 1, 4, sample_weight=weights).loss))
    assert_allclose(*(host_weights(net) for net, _ in nets), atol=1e-5)
    assert_allclose(*(loss for _, loss in nets), rtol=1e-5)


@pytest.fixture
def cuda_tensor(gpu, torch, request):
    if "card" not in request.fixturenames:
        return lambda values: torch.tensor(values, device="cuda")

    class OnCard(torch.Tensor):
        is_cuda = True

        def __array__(self, *args, **options):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

    return lambda values: torch.tensor(values).as_subclass(OnCard)


ESTIMATORS = [
    xpnn.LinearRegression(),
    xpnn.Perceptron(max_iter=2, random_state=0),
    xpnn.HebbianLearner(2, epochs=1, random_state=0),
    xpnn.SelfOrganizingMap(2, 2, epochs=1, random_state=0),
    xpnn.McCullochPitts(),
    xpnn.MLPClassifier(3, max_iter=2, random_state=0),
    xpnn.MLPRegressor(hidden_layer_sizes=3, max_iter=2, random_state=0),
    xpnn.TabularRegressor(effort="fast", random_state=0),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["torch", "cupy"])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda one: type(one).__name__)
def test_every_estimator_takes_arrays_on_the_card(gpu, cuda_tensor, estimator, kind):
    x, y, weights = normal(8, 3), np.arange(8) % 2, 1 + np.arange(8.0)
    results = []
    for place in (cuda_tensor if kind == "torch" else gpu.asarray, np.asarray):
        model = clone(estimator)
        takes_weights = "sample_weight" in model.fit.__code__.co_varnames
        model.fit(place(x), place(y), **{"sample_weight": place(weights)} if takes_weights else {})
        if hasattr(model, "partial_fit"):
            classes = {"classes": place(y[:2])} if is_classifier(model) else {}
            model.partial_fit(place(x), place(y), **classes)
        names = "predict", "transform", "predict_proba", "decision_function"
        found = [getattr(model, name)(place(x)) for name in names if hasattr(model, name)]
        if hasattr(model, "score"):
            extra = [place(weights)] if is_classifier(model) or is_regressor(model) else []
            found.append(model.score(place(x), place(y), *extra))
        results.append([one.get() if isinstance(one, gpu.ndarray) else one for one in found])
    for on_card, on_host in zip(*results, strict=True):
        assert_allclose(on_card, on_host)


def _no_memory(*arguments, **options):
    raise runtime.DriverError(2)


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (runtime.Module, "load", _no_memory),
        (runtime.Stream, "queue", _no_memory),
        (blas.Library, "_cublasCreate_v2", lambda *_: 1),
        (blas.Library, "_cublasGemmEx", lambda *_: 3),
    ],
    ids=["loading", "launching", "a cuBLAS handle", "a product"],
)
def test_a_card_that_is_full_for_a_while_keeps_its_kernels(card, monkeypatch, owner, name, failure):
    net = mlp(device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failure)
        with pytest.raises(xpnn.DeviceError, match="is full") as caught:
            net.predict(X)
    assert "pip" not in str(caught.value)
    launches = card.launches
    assert_allclose(net.predict(X), mlp(device="cpu").predict(X), atol=1e-5)  # with no warning
    assert card.launches > launches


def test_a_probe_that_fails_is_made_again(card):
    room, card.capacity = card.capacity, 0
    with pytest.raises(xpnn.DeviceError, match="it is full") as caught:
        mlp(device="cuda")
    assert "pip" not in str(caught.value)
    card.capacity, card.count = room, 0
    assert xpnn.available_devices() == ["cpu"]
    card.count = 1
    assert mlp(device="cuda").device == "cuda"


def test_one_kernel_that_fails_does_not_turn_off_the_others(card, monkeypatch):
    from xpnn.backend.cuda import driver

    mlp(4, 2, device="cuda").predict(X)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "machine_code", lambda *_: b"refused")
        with pytest.warns(RuntimeWarning, match=cards.FALLBACK) as caught:
            mlp(device="cuda").predict(X)
    assert "pip" not in str(caught[0].message)
    launches = card.launches
    mlp(4, 3, 2, activation="relu", device="cuda").predict(X)
    assert card.launches > launches


def test_code_that_the_driver_refuses_leaves_the_cache(card, monkeypatch, tmp_path):
    from xpnn.backend.cuda import driver
    from xpnn_kernels.cuda import compiler, library

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "machine_code", library.machine_code)
    monkeypatch.setattr(library, "ptx_of", lambda kernel, capability: kernel)
    monkeypatch.setattr(compiler, "assemble", lambda *_: b"refused")
    with pytest.warns(RuntimeWarning, match="CUDA_ERROR_222"):
        mlp(device="cuda").predict(X)
    assert not list(tmp_path.rglob("*.cubin"))

    # A new process, with the install repaired, that finds such code stored by another.
    def stale_at_first(kernel, capability):
        if kernel not in seen:
            seen.add(kernel)
            library.stored_or_built(library._path(kernel, capability), lambda: b"refused", "GPU")
        return library.machine_code(kernel, capability)

    seen = set()
    driver._driver.cache_clear()
    monkeypatch.setattr(compiler, "assemble", lambda kernel, _: pickle.dumps(kernel))
    monkeypatch.setattr(driver, "machine_code", stale_at_first)
    with warnings.catch_warnings(action="error"):
        mlp(device="cuda").predict(X)
    assert len(list(tmp_path.rglob("*.cubin"))) == len(seen) > 0


def test_every_float16_is_read_exactly(gpu):
    x = np.array([[0, -0.0, 6e-8, -6.1e-5, 6.2e-5, 1, -1.5, 1 / 3, 65504]], np.float16).T
    net = mlp(1, 1, device="cuda")
    net.layers[0].weights = [[1]]
    assert net.predict(gpu.asarray(x)).get().tolist() == x.tolist()
    for bad, name in ((np.inf, "inf"), (np.nan, "NaN")):
        with pytest.raises(ValueError, match=name):
            net.predict(gpu.asarray(np.full((1, 1), bad, np.float16)))


def test_the_benchmark_fails_a_timing_that_fell_back(card):
    card.run_kernel = lambda *launch: None
    trainer = XpnnTrainer(make_problem(Workload("small", (3, 2), batch_size=2)), "cuda")
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeWarning, match="CuPy"):
            trainer.train(1)
