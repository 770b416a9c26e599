"""Networks with traced layers and losses, against built-in ones and PyTorch."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import (
    DeclaredDense,
    TextbookDense,
    assert_close,
    both_paths,
    fit,
    mlp,
    normal,
    regression,
    targets_for,
)
from tests.tracing.models import VAE, Chain, Dense, Function, Towers, elbo, squared
from xpnn import SGD, ActivationLayer, Adam, AdamW, BatchNorm, Dropout, FCLayer, Network, Residual
from xpnn.layers.tree import parameters_of

X, Y = regression()
PIXELS = (X > 0).astype(float)


def values_of(net):
    return np.concatenate([p.value.ravel() for p in parameters_of(net.layers)])


def outcome(layers, loss="mse", x=X, y=Y, optimizer=None, weights=None, **options):
    net = Network(layers, loss, seed=0, dtype="float64", **options)
    history = fit(
        net, x, y, optimizer=optimizer or SGD(0.05), validation=0.2, sample_weight=weights
    )
    return [*history.loss, *history.val_loss, *net.predict(x).ravel()]


def assert_alike(first, second):
    assert_close(first, second, "float64", 1000)


@both_paths
def test_dense_layers_in_numpy_train_as_the_built_in_ones(compiled):
    built_in = mlp(4, 7, 2, dtype="float64").layers
    own = [Dense(built_in[0].weights), ActivationLayer(np.tanh), Dense(built_in[2].weights)]
    optimizer = AdamW(0.01, clip_norm=0.5, l2=0.1)
    expected = outcome(built_in, optimizer=optimizer)
    assert_alike(outcome(own, optimizer=optimizer, compiled=compiled), expected)


STACKS = {
    "rows": lambda: ([FCLayer(4, 6), BatchNorm(6), Dropout(0.3), xpnn.LayerNorm(6)], (4,), 6),
    "images": lambda: (
        [xpnn.Conv2D(2, 3, 3), ActivationLayer("relu"), xpnn.MaxPool2D(2), xpnn.Flatten()],
        (2, 6, 6),
        12,
    ),
    "sequences": lambda: (
        [Residual(xpnn.MultiHeadAttention(4, 2)), xpnn.LSTM(4, 3), xpnn.GlobalAvgPool()],
        (5, 4),
        3,
    ),
    "with a backward": lambda: ([TextbookDense(np.eye(4)), DeclaredDense(np.eye(4))], (4,), 4),
}


@pytest.mark.parametrize("name", STACKS)
def test_any_layer_can_be_called_in_traced_code(name):
    (plain, shape, width), (held, *_) = STACKS[name](), STACKS[name]()
    x = normal(50, *shape)
    expected = outcome([*plain, FCLayer(width, 2)], x=x, compiled=False)
    assert_alike(outcome([Chain(*held, FCLayer(width, 2))], x=x, compiled=False), expected)


def test_a_layers_own_backward_is_kept_when_its_forward_is_called_by_name():
    class Reversal(xpnn.BaseLayer):
        def forward(self, x):
            return x

        def backward(self, error, lr):
            return -error

    def through(self, x):
        return self.last.forward(self.dense.forward(x))

    held = Function(through, dense=FCLayer(4, 2), last=Reversal())
    assert_alike(outcome([held]), outcome([FCLayer(4, 2), Reversal()]))


def test_a_subclass_that_changes_only_forward_gets_that_gradient():
    class Squashed(FCLayer):
        def forward(self, x):
            return np.tanh(super().forward(x))

    assert_alike(outcome([Squashed(4, 2)]), outcome([FCLayer(4, 2), ActivationLayer("tanh")]))


@pytest.mark.parametrize("weights", [None, np.arange(50.0)])
def test_a_traced_loss_is_the_built_in_one(weights):
    expected = outcome(mlp(dtype="float64").layers, weights=weights)
    assert_alike(outcome(mlp(dtype="float64").layers, squared, weights=weights), expected)


def test_a_loss_may_give_its_mean_and_index_by_class():
    def cross_entropy(y, logits):
        return -np.log(xpnn.softmax(logits))[np.arange(len(y)), y].mean()

    y = targets_for("cross_entropy", 50, 2)
    assert_alike(*(outcome([FCLayer(4, 2)], one, y=y) for one in (cross_entropy, "cross_entropy")))
    with pytest.raises(ValueError, match="sample_weight needs a loss that returns one value a"):
        outcome([FCLayer(4, 2)], cross_entropy, y=y, weights=np.ones(50))


@pytest.mark.parametrize(
    ("loss", "ending"),
    [
        ("cross_entropy", lambda self, z: xpnn.softmax(z / 2)),
        ("cross_entropy", lambda self, z: np.exp(z / 2) / np.exp(z / 2).sum(-1, keepdims=True)),
        ("binary_cross_entropy", lambda self, z: xpnn.sigmoid(z / 2)),
        ("binary_cross_entropy", lambda self, z: 1 / (1 + np.exp(-z / 2))),
    ],
)
def test_traced_probabilities_are_not_squashed_again(loss, ending):
    y = targets_for(loss, 50, 3)
    logits, probabilities = (
        outcome([FCLayer(4, 3), Function(last)], loss, y=y, compiled=False)[:4]
        for last in (lambda self, z: z / 2, ending)
    )
    assert_alike(probabilities, logits)


def test_shared_weights_branches_and_several_outputs_train_as_in_pytorch(torch):
    def model(self, x, tanh=np.tanh):
        code = tanh(x @ self.weights)
        return {"copy": code @ self.weights.T + x, "code": code}

    def loss(y, outputs):
        return ((outputs["copy"] - y["x"]) ** 2).sum(1) + abs(outputs["code"] - y["code"]).sum(1)

    layer = Function(model)
    layer.add_parameter("weights", normal(4, 2))
    twin = type("Twin", (), {"weights": torch.tensor(normal(4, 2), requires_grad=True)})
    optimizer, x = torch.optim.Adam([twin.weights], 0.01), torch.tensor(X)
    net = Network([layer], loss, dtype="float64")
    for _ in range(8):  # past the call from which steps are bound
        optimizer.zero_grad()
        expected = loss({"x": x, "code": torch.tensor(Y)}, model(twin, x, torch.tanh)).mean()
        expected.backward()
        optimizer.step()
        assert net.step(X, {"x": X, "code": Y}, Adam(0.01)) == pytest.approx(expected.item())
    assert_alike(layer.weights, twin.weights.detach().numpy())
    assert_alike(net.predict(X)["code"], np.tanh(X @ layer.weights))


def test_a_loss_on_second_derivatives_trains_as_in_pytorch(torch):
    net = mlp(1, 5, 1, dtype="float64", loss=None)
    net.set_loss(lambda x, u: (xpnn.grad(xpnn.grad(net))(x) + u) ** 2)
    weights = [torch.tensor(p.value, requires_grad=True) for p in parameters_of(net.layers)]
    x = torch.tensor(X[:, :1], requires_grad=True)
    u = torch.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    assert_alike(xpnn.grad(net)(X[:, :1]), slope.detach().numpy())
    ((curve + u) ** 2).mean().backward()
    net.step(X[:, :1], X[:, :1], SGD(0.1))
    expected = torch.cat([(w - 0.1 * w.grad).ravel() for w in weights]).detach().numpy()
    assert_alike(values_of(net), expected)


def test_a_layer_with_no_second_derivative_says_so():
    net = Network([xpnn.LSTM(4, 2)], seed=0, dtype="float64")
    assert xpnn.grad(net)(normal(3, 5, 4)).shape == (3, 5, 4)
    with pytest.raises(xpnn.TracingError, match=r"LSTM\(4, 2\) has no second derivative"):
        xpnn.grad(xpnn.grad(net))(normal(3, 5, 4))


def test_logarithms_of_probabilities_survive_far_logits():
    far = np.array([[-2000.0, 0, 1000]])
    assert_array_equal(xpnn.grad(lambda z: np.log(xpnn.softmax(z))[:, 0])(far), [[1, 0, -1]])
    assert_array_equal(xpnn.grad(lambda z: np.log(xpnn.sigmoid(z)))(far), [[1, 0.5, 0]])


def test_stop_gradient():
    slope = xpnn.grad(lambda x: x * xpnn.stop_gradient(x * x))
    assert_array_equal(slope(np.array([2.0, 3.0])), [4, 9])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_another_network_is_read_as_it_stands_and_not_trained(dtype):
    teacher = Network([FCLayer(4, 2), BatchNorm(2)], "mse", seed=1, dtype=dtype)
    student = Network([FCLayer(4, 2)], lambda x, out: squared(teacher(x), out), seed=0)
    for change in range(8):
        before = values_of(teacher)
        expected = np.mean((teacher.predict(X) - student.predict(X)) ** 2)
        assert student.step(X, X) == pytest.approx(expected, rel=1e-5)
        assert_array_equal(values_of(teacher), before)
        if change % 2:
            fit(teacher, X, Y)
        else:
            teacher.layers[0].weights = normal(4, 2, seed=change)


def test_an_estimators_network_is_the_same_inside_a_trace():
    inner, far = xpnn.MLPRegressor(max_iter=5, tol=1, n_iter_no_change=1).fit(X, Y).network_, X * 99
    outer = Network([Function(lambda self, x: inner(x))], dtype="float64", compiled=False)
    with pytest.warns(UserWarning, match="column"):
        assert_alike(outer.predict(far), inner.predict(far))


def test_dicts_go_in_by_name_everywhere():
    random = np.random.default_rng(0)
    x, y = {"user": random.integers(5, size=50), "item": random.integers(7, size=50)}, Y[:, 0]
    net, twin = (Network([Towers()], "mse", seed=0) for _ in range(2))
    history = fit(net, x, y, 2, 25, shuffle=False, validation=(x, y), metrics=["r2"])
    halves = [({k: x[k][s] for k in ("item", "user")}, y[s]) for s in (slice(25), slice(25, 50))]
    assert fit(twin, halves).loss == history.loss
    tower = net.layers[0]
    expected = (tower.users.weights[x["user"]] * tower.items.weights[x["item"]]).sum(1)
    assert_allclose(net.predict(x)[:, 0], expected, atol=1e-5)
    assert net.evaluate(x, y) == pytest.approx(np.mean((expected - y) ** 2), rel=1e-5)


@pytest.mark.parametrize("call", [fit, Network.step, lambda net, x, y: net.predict(x)])
def test_an_index_out_of_range_is_an_error_and_changes_nothing(call):
    x, y = {"user": np.array([0, 1]), "item": np.array([0, 6])}, np.ones(2)
    net = Network([Towers()], "mse", seed=0)
    for _ in range(5):
        call(net, x, y)
    before, x["item"][1] = (values_of(net), net.steps_done), 7
    with pytest.raises(ValueError, match=r"Embedding\(7, 3\) must be whole numbers from 0 to 6"):
        call(net, x, y)
    assert_array_equal(values_of(net), before[0])
    assert net.steps_done == before[1]


def test_a_loss_needs_no_targets():
    net = Network([FCLayer(4, 2)], lambda y, out: (out**2).mean() if y is None else 0, seed=0)
    assert fit(net, X, None, 1, 50).loss == [pytest.approx(np.mean(mlp(4, 2).predict(X) ** 2))]


def test_a_graph_sees_all_of_its_nodes_at_once():
    links, x = normal(500, 500) / 20, normal(500, 4)
    net = Network([Function(lambda self, x: links @ self.dense(x), dense=FCLayer(4, 2))], "mse")
    fit(net, x, x[:, :2], 2, 500)
    assert_allclose(net.predict(x), links @ net.layers[0].dense(x), atol=1e-4)


def test_noise_is_new_at_each_step_and_is_the_seeds():
    def noise(self, x):
        return np.concatenate([xpnn.random.normal(x.shape), xpnn.random.uniform(x.shape)], axis=1)

    net, twin, other = (Network([Function(noise)], seed=seed) for seed in (0, 0, 1))
    first, second = (net.predict(np.zeros((20_000, 1))) for _ in range(2))
    assert_array_equal(twin.predict(np.zeros((20_000, 1))), first)
    assert len(np.unique(first[:, 0])) > 19_900
    columns = np.hstack([first, second, other.predict(np.zeros((20_000, 1)))])
    assert_allclose(np.corrcoef(columns.T), np.eye(6), atol=0.03)
    assert_allclose([first.mean(0), first.std(0)], [[0, 0.5], [1, 12**-0.5]], atol=0.02)
    assert np.mean(abs(first[:, 0]) > 2) == pytest.approx(0.0455, abs=0.005)


def test_predicting_with_noise_changes_no_statistic_and_no_training():
    net, twin = (Network([BatchNorm(4), Dropout(0.5)], "mse", seed=0) for _ in range(2))
    noisy, again = net.predict(X, training=True), net.predict(X, training=True)
    assert_allclose(noisy[noisy != 0], 2 * net.predict(X)[noisy != 0], rtol=1e-6)
    assert 0.4 < np.mean((noisy == 0) != (again == 0)) < 0.6
    assert fit(net, X, X).loss == fit(twin, X, X).loss


def test_a_traced_model_resumes_to_the_same_bits(tmp_path, capsys):
    net = Network([VAE()], elbo, seed=0)
    fit(net, PIXELS, PIXELS)
    net.save(tmp_path / "net")
    twins = [xpnn.load(tmp_path / "net", custom=[VAE, elbo]), pickle.loads(pickle.dumps(net))]
    expected = fit(net, PIXELS, PIXELS).loss
    assert [fit(twin, PIXELS, PIXELS).loss for twin in twins] == [expected] * 2
    assert [part.shape for part in net.predict(PIXELS)] == [(50, 4), (50, 2), (50, 2)]
    net.summary((4,))
    assert "(n, 4), (n, 2), (n, 2)" in capsys.readouterr().out


@pytest.mark.parametrize("hold", [Chain, lambda *layers: Residual(layers, shortcut=[])])
def test_rates_by_layer_are_pytorchs_groups(hold, torch):
    layers = [FCLayer(4, 4), FCLayer(4, 4)]
    net = Network([hold(*layers)], "mse", seed=0, dtype="float64")
    net.layers[0].lr_scale, layers[0].lr_scale = 0.5, 0.1
    groups = [[torch.tensor(a, requires_grad=True) for a in (la.weights, la.bias)] for la in layers]
    rates = ({"params": g, "lr": lr} for g, lr in zip(groups, (0.005, 0.05), strict=True))
    optimizer = torch.optim.AdamW(list(rates))
    for _ in range(3):
        optimizer.zero_grad()
        (a, b), (c, d) = groups
        x = torch.tensor(X)
        ((((x @ a + b) @ c + d) + (hold is not Chain) * x) ** 2).mean().backward()
        optimizer.step()
    fit(net, X, 0 * X, 3, 50, optimizer=AdamW(0.1))
    assert_alike(values_of(net), torch.cat([w.ravel() for g in groups for w in g]).detach().numpy())
    assert copy.deepcopy(layers[0]).lr_scale == 0.1


def test_steps_are_those_of_fit():
    y = targets_for("cross_entropy", 50, 2)
    net, twin = (mlp(dropout=0.2, loss="cross_entropy") for _ in range(2))
    optimizer = Adam(xpnn.CosineDecay(0.01, 300))
    history = fit(twin, X, y, 60, 10, shuffle=False, optimizer=optimizer)
    losses = [net.step(X[s : s + 10], y[s : s + 10], optimizer) for s in [*range(0, 50, 10)] * 60]
    assert_array_equal(values_of(net), values_of(twin))
    assert_allclose(np.reshape(losses, (60, 5)).mean(axis=1), history.loss, rtol=1e-5)
    for x, labels, fault in ((X[:10] * np.nan, y[:10], "x must be"), (X[:10], y[:10] + 5, "class")):
        with pytest.raises(ValueError, match=fault):
            net.step(x, labels)
    assert_array_equal(values_of(net), values_of(twin))


def test_a_step_follows_edits():
    net, twin = mlp(), mlp()
    edits = [
        lambda net: setattr(net.optimizer, "lr", 0.1),
        lambda net: setattr(net.layers[0], "weights", np.ones((4, 7))),
        lambda net: setattr(net.layers[0], "trainable", False),
        lambda net: net.set_loss("mae"),
        lambda net: fit(net, X, Y, shuffle=False, optimizer=SGD(0.01, 0.9)),
    ]
    for edit in edits:
        for _ in range(5):
            net.step(X, Y)
            fit(twin, X, Y, 1, 50)
        edit(net), edit(twin)
    assert_array_equal(values_of(net), values_of(twin))


def test_an_array_that_was_read_keeps_its_values_when_weights_are_assigned():
    net = mlp()
    layer, runner = net.layers[0], net._current_runner()
    layer.weights = np.ones((4, 7))
    assert net._current_runner() is runner
    row = layer.weights[0]
    layer.weights = np.zeros((4, 7))
    assert_array_equal(row, 1)
    assert not net.predict(X).any()


def test_gradients_of_a_traced_layer_can_be_checked():
    layer = Chain(Dense(normal(4, 3)), ActivationLayer(np.sin), xpnn.LayerNorm(3), Dropout(0.2))
    assert xpnn.check_gradients(layer, X[:5])
    with pytest.raises(AssertionError, match="the gradient of the input"):
        xpnn.check_gradients(Function(lambda self, x: x * xpnn.stop_gradient(x)), X[:5])
