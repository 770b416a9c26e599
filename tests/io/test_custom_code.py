"""Users' own layers, functions and optimizers in a file."""

import sys
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import xpnn
from tests.support import (
    DeclaredDense,
    TextbookDense,
    assert_same_weights,
    fit,
    mlp,
    normal,
    regression,
)
from xpnn import SGD, ActivationLayer, Adam, BaseLayer, Dropout, FCLayer, ModelFileError, Network
from xpnn.io.scratch import without_scratch
from xpnn.schedules import Schedule

X, Y = regression()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net"


class Momentum:
    velocity = 0.0

    def step(self, gradient):
        self.velocity = 0.9 * self.velocity + gradient
        return self.velocity


class Tangled(BaseLayer):
    """Keeps its state in every awkward way."""

    def __init__(self):
        self.inner = [Dropout(0.3), FCLayer(4, 4)]
        self.store = {"w": np.asfortranarray(normal(4, 2))}
        self.tied = self.store["w"]
        self.helper, self.squash, self.slope = Momentum(), np.tanh, self._slope
        self.random, self.legacy = np.random.default_rng(1), np.random.RandomState(2)
        self.calls = 0

    def _slope(self):
        return 1 - self.output**2

    def forward(self, x):
        for layer in self.inner:
            x = layer.forward(x)
        self.input = x
        self.output = self.squash(x @ self.store["w"])
        return self.output

    def backward(self, output_error, lr):
        self.calls += 1
        error = output_error * self.slope() * self.random.random() * self.legacy.rand()
        self.tied -= lr / self.calls * self.helper.step(self.input.T @ error)
        return self.inner[0].backward(self.inner[1].backward(error @ self.tied.T, lr))


class Widened(FCLayer):
    def __init__(self, size):
        super().__init__(2 * size, size)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TextbookDense(normal(4, 2)),
        lambda: DeclaredDense(normal(4, 2)),
        lambda: Widened(2),
        Tangled,
    ],
)
def test_a_users_layer_trains_on_to_the_same_bits(make, path):
    net = Network([FCLayer(4, 4), make()], "mse", seed=0)
    fit(net, X, Y, optimizer=SGD(0.05, 0.5))
    net.save(path)
    twin = xpnn.load(path, custom=[type(net.layers[1]), Momentum])
    assert fit(twin, X, Y).loss == fit(net, X, Y).loss
    assert_array_equal(twin.predict(X), net.predict(X), strict=True)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, -np.inf, 'te"xt\n\ud800'],
        {1: (2, [3]), (4, "5"): {6}, "same": "id", "layer": 0},
        (np.float32(0.1), np.bool_(True), np.dtype("int8"), np.float16, xpnn.relu_deriv),
        [np.arange(6, dtype="u1").reshape(2, 3)[:, ::2], np.empty((0, 2)), np.array(1.5)],
    ],
)
def test_attributes_come_back_as_they_were(value, path):
    layer = TextbookDense(np.eye(2))
    layer.extra = value
    Network([layer]).save(path)
    assert repr(xpnn.load(path, custom=[TextbookDense]).layers[0].extra) == repr(value)


@pytest.mark.parametrize("value", [threading.Lock(), deque([np.ones(2)]), np.array(["a"])])
def test_what_a_file_cannot_hold_is_named_unless_getstate_deals_with_it(value, path):
    class Careful(TextbookDense):
        def __getstate__(self):
            return {"doubled": 2 * self.weights}

        def __setstate__(self, state):
            self.__init__(state["doubled"] / 2)

    plain, careful = TextbookDense(np.eye(2)), Careful(np.eye(2))
    plain.extra = careful.extra = [value]
    with pytest.raises(TypeError, match=r"cannot save layers\.0\.extra\.0.*__getstate__"):
        Network([plain]).save(path)
    Network([careful]).save(path)
    assert_array_equal(xpnn.load(path, custom=[Careful]).predict([[1, 2]]), [[1, 2]])


def test_the_last_batch_stays_out_of_the_file(path):
    net = Network([TextbookDense(normal(4, 2))], "mse")
    save = xpnn.Checkpoint(path, every_steps=1)
    with pytest.raises(ZeroDivisionError):
        fit(net, X, Y, callbacks=[xpnn.EarlyStopping(), save, lambda n, h: 1 / (2 - len(h.loss))])
    assert net.layers[0].input.shape == (2, 4)
    shapes = [array.shape for array in load_file(path).values()]
    assert shapes.count((4, 2)) == 2  # the weights, and the best ones
    assert (2, 4) not in shapes


def test_only_what_is_certain_to_be_overwritten_counts_as_a_batch():
    class Stateful(BaseLayer):
        def forward(self, x):
            self.input = x
            self.carried = self.carried + x
            self.fetched = getattr(self, "fetched", 0) + x
            self.listed = [self.listed[i] for i in range(2)]
            self.indirect = self.helper()
            x.others = 0
            if self.training:
                self.mean = x.mean()
            self.output = x
            if x.size:
                return x
            self.late = x

        def helper(self):
            return self.indirect

    names = [
        "input",
        "output",
        "carried",
        "fetched",
        "listed",
        "indirect",
        "others",
        "mean",
        "late",
    ]
    kept = without_scratch(Stateful(), dict.fromkeys(names, 1))
    assert [name for name in names if kept[name] is None] == names[:2]


def test_missing_code_is_listed_and_never_imported(path):
    def cube(x):
        return x**3

    slope = lambda x: 3 * x**2  # noqa: E731
    net = Network([TextbookDense(np.eye(4)), ActivationLayer(cube, slope), FCLayer(4, 1)])
    net.save(path)
    modules = set(sys.modules)
    with pytest.raises(
        ModelFileError, match=r"TextbookDense \(at layers.0\), cube .*1.activation_d"
    ):
        xpnn.load(path)
    assert set(sys.modules) == modules
    with pytest.raises(TypeError, match="pass a dict"):
        xpnn.load(path, custom=[TextbookDense, cube, slope])
    custom = {"TextbookDense": TextbookDense, "cube": cube, "layers.1.activation_deriv": slope}
    assert_array_equal(xpnn.load(path, custom=custom).predict(X), net.predict(X))


def test_two_functions_of_one_name_are_not_confused(path):
    def line(slope):
        def function(x):
            return slope * x

        return function

    first, second = line(2), line(3)
    Network([ActivationLayer(first, np.sign), ActivationLayer(second, np.sign)]).save(path)
    with pytest.raises(ModelFileError, match=r"layers\.1\.activation"):
        xpnn.load(path, custom=[first])
    net = xpnn.load(path, custom={"function": first, "layers.1.activation": second})
    assert net.predict([[1]]) == 6


class Halving(Schedule):
    def __call__(self, step):
        return 0.1 * 0.5 ** (step // 3)


@dataclass
class Timid(Adam):
    def coefficients(self, lr, t):
        return super().coefficients(lr / 2, t)


DECAY = lambda step: 0.1 / (1 + step)  # noqa: E731


@pytest.mark.parametrize(
    ("optimizer", "custom"),
    [(Adam(DECAY), {"lr": DECAY}), (Adam(Halving()), {"lr": Halving()}), (Timid(0.1), [Timid])],
)
def test_a_users_schedule_or_optimizer_must_be_given_again_but_only_to_train(
    optimizer, custom, path
):
    net = mlp()
    fit(net, X, Y, optimizer=optimizer)
    net.save(path)
    at_load, at_fit = xpnn.load(path, custom=custom), xpnn.load(path)
    assert_array_equal(at_fit.predict(X), net.predict(X))
    with pytest.raises(ValueError, match=r"your own code.*custom=.*optimizer="):
        fit(at_fit, X, Y)
    at_fit.save(path)
    saved_again = xpnn.load(path)
    fit(net, X, Y)
    for twin, given in ((at_load, None), (at_fit, optimizer), (saved_again, optimizer)):
        fit(twin, X, Y, optimizer=given)
        assert_same_weights(twin, net)


def test_a_users_loss_must_be_given_again_but_only_to_train(path):
    def quartic(y, prediction):
        return np.mean((prediction - y) ** 4)

    def quartic_deriv(y, prediction):
        return 4 * (prediction - y) ** 3 / y.size

    net = mlp()
    net.set_loss(quartic, quartic_deriv)
    net.save(path)
    bare = xpnn.load(path)
    assert_array_equal(bare.predict(X), net.predict(X))
    with pytest.raises(ValueError, match=r"'quartic'.*set_loss"):
        fit(bare, X, Y)
    bare.set_loss(quartic, quartic_deriv)
    twin = xpnn.load(path, custom=[quartic, quartic_deriv])
    assert fit(twin, X, Y).loss == fit(net, X, Y).loss == fit(bare, X, Y).loss
