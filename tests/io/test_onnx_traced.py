"""Exported traced networks in ONNX Runtime, against the same code run by NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import TextbookDense, assert_close, both_dtypes, mlp, normal
from tests.tracing.models import VAE, Chain, Dense, Function, Towers, elbo, squared
from tests.tracing.programs import OPERATIONS, Program
from xpnn import ActivationLayer, Dropout, FCLayer, Network, Residual
from xpnn.layers.rescale import HoldOutputs
from xpnn.layers.tree import parameters_of

ROWS = 1, 2, 6, 9  # the export itself traces neither 6 nor 9


class Exported:
    def __init__(self, optional, net, path, *shape):
        onnx, runtime = optional("onnx"), optional("onnxruntime")
        net.export_onnx(path, *shape)
        self.model, self._dtype = onnx.load(path), net.dtype
        onnx.checker.check_model(self.model, full_check=True)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = {port.name: port.shape for port in self._session.get_inputs()}
        self.outputs = [port.name for port in self._session.get_outputs()]

    def __call__(self, x):
        named = x if isinstance(x, dict) else {"input": x}
        feed = {k: a.astype(self._dtype) if a.dtype.kind == "f" else a for k, a in named.items()}
        results = self._session.run(None, feed)
        return results[0] if self.outputs == ["output"] else results

    def check(self, function, *shape, roundings=64):
        for rows in ROWS:
            x = normal(rows, *shape, seed=rows)
            assert_close(self(x), function(x), self._dtype, roundings)


@pytest.fixture
def export(optional, tmp_path):
    return lambda net, *shape: Exported(optional, net, tmp_path / "net.onnx", *shape)


def network(*layers, dtype="float32", loss=None):
    net = Network(layers, loss, dtype=dtype, seed=0, compiled=False, device="cpu")
    for seed, parameter in enumerate(parameters_of(layers)):
        parameter.value[...] += np.abs(normal(*parameter.shape, seed=seed)) / 4
    return net


def of(function, dtype="float32"):
    return network(Function(lambda self, x: function(x)), dtype=dtype)


def covering_programs():
    """A few that have every operation between them, but gelu, which needs float32."""
    left = {*OPERATIONS} - {"gelu"}
    for program in (Program(seed, None) for seed in range(500)):
        wanted = left.intersection(program.names)
        if len(wanted) > len(left) // 16 and "gelu" not in program.names:
            left -= wanted
            yield program
        if not left:
            return
    raise AssertionError(f"no program has {left}")


def test_random_programs(export):
    for number, program in enumerate(covering_programs()):
        is_free = number % 6 == 0  # a fixed batch takes a tenth of the traces

        def forward(x, run=program.run, shape=program.x.shape, rows=-1 if is_free else 6):
            """A program takes one sample. Its second result sums over all of its steps."""
            results = run(x.reshape(rows, *shape)[-1])
            return tuple(np.broadcast_to(one, (len(x), *np.shape(one))) for one in results)

        net, batch = of(forward, "float64"), np.outer(np.arange(6) == 5, program.x)
        net.predict(batch)
        exported = export(net)
        for x in (batch, batch[-1:])[: 1 + is_free]:
            for result, expected in zip(exported(x), forward(x), strict=True):
                limit = 1e-11 * max(1, np.abs(expected).max())
                assert_allclose(result, expected, 0, limit, err_msg=str(program.names))


ON_BATCHES = {
    "heads": lambda x: (lambda h: (h @ h.mT / 3 @ h).swapaxes(1, 2))(x.reshape(len(x), 3, 2, 2)),
    "rows joined": lambda x: np.tanh(x.reshape(-1, 4) @ np.eye(4)[::-1]).reshape(x.shape),
    "einsum": lambda x: np.einsum("bij,bkj->bki", x, np.sin(x)),
    "reductions": lambda x: x.max(1) * x.min(1) + x.std(1) + x.cumsum(1)[:, -1],
    "slices": lambda x: np.concatenate([x[:, ::-1, 1::2], np.roll(x, 1, 2)], -1),
    "padding": lambda x: np.pad(x, [(0, 0), (1, 0), (2, 1)], constant_values=0.3),
    "a blank state": lambda x: np.zeros((len(x), 4)) + x[:, 0] * np.full((len(x), 1), 0.3),
    "the best": lambda x: x[np.arange(len(x)), x[:, :, 0].argmax(1)],
    "along an axis": lambda x: np.take_along_axis(x, x.argmin(2, keepdims=True), 2),
    "logic": lambda x: np.where(((x > 0) ^ (x < 1)).all(1) | (x > 1).any(1), 1, x[:, 0] // 0.3),
    "whole numbers": lambda x: (x > 0).astype(int) @ np.arange(4) % 4 + (x > 0).min(2),
    "standardised": lambda x: (x - x.mean(0)) / np.sqrt(x.var((0, 1), ddof=1) + 1),
    "across rows": lambda x: xpnn.softmax(x[:, 0] @ x[:, 1].T) @ x[:, 2] / np.sqrt(len(x)),
    "all pairs": lambda x: x[:, 0] * abs(x[:, None] - x).mean() + 0.3 / len(x),
    "reversed": lambda x: x[::-1] + np.arange(len(x))[:, None, None] / len(x),
    "two views": lambda x: np.subtract(*np.split(np.concatenate([x, x * x]), 2)),
    "a gradient": xpnn.grad(
        lambda x: x[:, [0, 0, 2], 1::2] ** 2 * x[:, ::2].max((1, 2))[:, None, None]
    ),
    "one row apart": lambda x: x - x.mean(0) if len(x) > 1 else 2 * x,
}


@pytest.mark.parametrize("name", ON_BATCHES)
def test_sizes_and_constants_follow_the_rows(name, export):
    export(of(ON_BATCHES[name]), (3, 4)).check(ON_BATCHES[name], 3, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if len(x) < 1000 else -x,
        lambda x: x if len(x) != 3 else -x,
        lambda x: x * (len(x) % 2),
        lambda x: x - x[:32].mean(0),
        lambda x: x * np.log(len(x)),
        lambda x: np.eye(len(x))[::-1] @ x,
        lambda x: np.roll(x, 1, axis=0),
        lambda x: x.cumsum(axis=0),
        lambda x: np.stack([row * 2 for row in x]),
    ],
)
def test_what_cannot_follow_the_rows_is_refused(function, export, tmp_path):
    with pytest.raises(ValueError, match="changes with the number of rows"):
        export(of(function), (4,))
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_predict_is_refused(export):
    with pytest.raises(ValueError, match="each output must be an array with a row"):
        export(of(lambda x: (x, x.sum())), (4,))
    with pytest.raises(ValueError, match="fails on a batch of 1: forward turned"):
        export(of(lambda x: x[:, :1].squeeze()), (4,))


def test_a_graph_of_all_the_rows_has_a_fixed_batch(export):
    links, x = normal(20, 20), normal(20, 4)
    net = network(Function(lambda self, x: links @ self.dense(x), dense=FCLayer(4, 2)))
    net.predict(x)
    exported = export(net)
    assert exported.inputs == {"input": [20, 4]}
    assert_close(exported(x), links @ net.layers[0].dense(x), "float32")


@both_dtypes
def test_small_results_keep_their_digits(dtype, export):
    def forward(x):
        small = xpnn.sigmoid(-abs(x)), xpnn.softplus(-abs(x))
        return np.hstack([*small, np.expm1(x), np.log1p(abs(x)), np.logaddexp(x, -np.inf)])

    x = np.outer([-1, 1], [0, 1e-20, 1e-9, 1e-4, 0.4, 0.6, 3, 20, 60]).astype(dtype)
    assert_allclose(export(of(forward, dtype), (9,))(x), forward(x), 16 * np.finfo(dtype).eps)


@both_dtypes
def test_a_vae_gives_its_three_outputs_even_from_a_file(dtype, export, tmp_path):
    net = network(VAE(), dtype=dtype, loss=elbo)
    net.save(tmp_path / "net")
    exported = export(xpnn.load(tmp_path / "net", custom=[VAE], device="cpu"), (4,))
    assert exported.outputs == ["output_0", "output_1", "output_2"]
    assert "If" not in {node.op_type for node in exported.model.graph.node}
    for x in (normal(rows, 4) for rows in ROWS):
        for result, expected in zip(exported(x), net.layers[0](x), strict=True):
            assert_close(result, expected, dtype)


def test_ids_go_in_by_name_and_are_checked(export):
    net = network(towers := Towers())
    with pytest.raises(ValueError, match="call predict first"):
        export(net)
    x = {"user": np.array([0, 4, 2]), "item": np.array([6, 0, 0])}
    net.predict(x)
    exported = export(net)
    assert exported.inputs == {"user": ["batch"], "item": ["batch"]}
    for rows in (1, 3):
        some = {name: ids[:rows] for name, ids in x.items()}
        assert_close(exported(some), towers(**some)[:, None], "float32")
    for user in (-1, 5):
        with pytest.raises(Exception, match="running Gather node"):
            exported({"user": np.array([user]), "item": np.array([0])})


def test_fields_keep_their_kinds_in_and_out(export):
    def forward(self, x, mask, count, unused):
        return {"x": x.reshape(len(x), -1) * mask, "next": count + 1, "any": mask.any(1), 3: x}

    def data(rows):
        x, count = normal(rows, 2, 3).astype("float32"), np.arange(rows)
        return {"x": x, "mask": normal(rows, 6, seed=1) > 1, "count": count, "unused": count}

    net = network(Function(forward))
    net.predict(data(3))
    exported = export(net)
    assert exported.outputs == ["output_x", "next", "any", "3"]
    for x in map(data, ROWS):
        for result, expected in zip(exported(x), forward(None, **x).values(), strict=True):
            assert_array_equal(result, expected, strict=True)


STACKS = {
    "rows": (lambda: [FCLayer(4, 6), xpnn.BatchNorm(6), Dropout(), xpnn.LayerNorm(6)], (4,)),
    "images": (lambda: [xpnn.Conv2D(2, 3, 3), xpnn.MaxPool2D(2), xpnn.Flatten()], (2, 6, 6)),
    "sequences": (
        lambda: [Residual(xpnn.MultiHeadAttention(4, 2, True)), xpnn.LSTM(4, 3), FCLayer(3, 2)],
        (5, 4),
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_built_in_layers_inside_before_and_after_traced_code(name, export):
    make, shape = STACKS[name]
    (first, *middle, last), gelu = make(), ActivationLayer("gelu")
    plain = network(first, *middle, gelu, last)
    for layers in ([Chain(first, *middle, gelu, last)], [first, *middle, Chain(gelu), last]):
        export(Network(layers, device="cpu"), shape).check(plain.predict, *shape)


def test_tokens_and_the_textbooks_shapes(export):
    net = network(xpnn.Embedding(5, 3), ActivationLayer(np.sin))
    tokens = np.array([[0, 4], [2, 2], [1, 3]])
    assert_close(export(net, (2,))(tokens), np.sin(net.layers[0].weights[tokens]), "float32")
    net = network(FCLayer(4, 3), Dense(normal(3, 2)))
    export(net).check(net.predict, 4)
    export(net, (1, 4)).check(net.predict, 1, 4)
    with pytest.raises(ValueError, match="cannot hold None"):
        export(net, (None, 4))


def test_a_traced_loss_leaves_the_length_free(export):
    net = network(xpnn.LSTM(4, 2), loss=squared)
    net.predict(normal(3, 5, 4))
    export(net).check(net.predict, 7, 4)


def test_outputs_are_held_inside_and_after_traced_code(export):
    hold = HoldOutputs(4, 2)
    layers = FCLayer(4, 2), hold
    plain = network(*layers)
    hold.limits, hold.bounds = np.outer([-1.5, 1.5], np.ones(4)), np.outer([-0.1, 0.1], np.ones(2))
    for held in ([Chain(*layers)], [Chain(layers[0]), hold]):
        export(Network(held, device="cpu"), (4,)).check(plain.predict, 4)


@both_dtypes
def test_derivatives_of_another_network_in_a_forward(dtype, export):
    inner = mlp(4, 5, 1, dtype="float64")
    slope = xpnn.grad(lambda x: inner(x) * x[:, ::3].sum(1, keepdims=True))
    for function in (slope, xpnn.grad(slope)):
        export(of(function, dtype), (4,)).check(function, 4)


def test_noise_that_is_on_in_prediction_is_drawn_afresh(export):
    drop = Dropout(0.25)
    drop.training = True

    def forward(x):
        return np.hstack([xpnn.random.normal(x.shape), xpnn.random.uniform(x.shape), drop(x)])

    exported, x = export(of(forward), (1,)), np.ones((20_000, 1))
    first, second = exported(x), exported(x)
    assert_allclose(np.corrcoef(np.hstack([first, second]).T), np.eye(6), atol=0.05)
    assert_allclose([first.mean(0), first.var(0)], [[0, 0.5, 1], [1, 1 / 12, 1 / 3]], atol=0.06)
    assert_allclose(np.unique(first[:, 2]), [0, 4 / 3])
    assert exported(x[:1]).shape == (1, 3)


def test_what_is_not_traced_is_refused(export, tmp_path):
    class Sorted(FCLayer):
        def forward(self, x):
            return np.sort(super().forward(x))

    lstm = xpnn.LSTM(2, 2)
    for layer, message in [
        (Chain(TextbookDense(np.eye(2))), r"cannot export TextbookDense\(.*not traced"),
        (Chain(ActivationLayer(np.sin, np.cos)), r"cannot export ActivationLayer\(.*not traced"),
        (Function(lambda self, x: np.sort(x)), r"test_onnx_traced.py.*np.sort cannot be traced"),
        (Sorted(2, 2), "np.sort cannot be traced"),
        (Function(lambda self, x: xpnn.grad(lstm)(x[:, None])), r"xpnn.grad through LSTM"),
    ]:
        with pytest.raises(TypeError, match=message):
            export(network(layer), (2,))
    assert not list(tmp_path.iterdir())
