"""Exported networks against ONNX Runtime."""

import numpy as np
import pytest

import xpnn
from tests.io.networks import KINDS, images, sequences, trained
from tests.support import ACTIVATIONS, TextbookDense, assert_close, both_dtypes, mlp, normal
from xpnn import (
    LSTM,
    ActivationLayer,
    AvgPool2D,
    BatchNorm,
    Conv2D,
    Dropout,
    Embedding,
    FCLayer,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    MaxPool2D,
    MultiHeadAttention,
    Network,
    PositionEmbedding,
    Residual,
)
from xpnn.layers.tree import parameters_of


class Exported:
    def __init__(self, optional, net, path, *shape):
        onnx, runtime = optional("onnx"), optional("onnxruntime")
        net.export_onnx(path, *shape)
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        self.shapes = [
            [axis.dim_value or axis.dim_param for axis in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input, *model.graph.output)
        ]
        self._net = net
        self._session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def __call__(self, x):
        x = x if x.dtype.kind == "i" else x.astype(self._net.dtype)
        return self._session.run(["output"], {"input": x})[0]

    def check(self, *inputs):
        for x in inputs:
            output, dtype = self(x), self._net.dtype
            assert output.dtype == dtype
            assert_close(output, self._net.predict(x), dtype, roundings=64)


@pytest.fixture
def export(optional, tmp_path):
    return lambda net, *shape: Exported(optional, net, tmp_path / "net.onnx", *shape)


def scrambled(*layers, dtype="float32"):
    """No weight is left at a value, such as 0 or 1, at which a slip would not show."""
    net = Network(layers, dtype=dtype, seed=0, compiled=False, device="cpu")
    for seed, parameter in enumerate(parameters_of(layers)):
        parameter.value[...] += np.abs(normal(*parameter.shape, seed=seed)) / 4
    return net


ROWS, SEQUENCES, IMAGES = [(6,)], [(5, 6), (1, 6), (7, 6)], [(6, 7, 8), (6, 5, 11)]


@both_dtypes
@pytest.mark.parametrize(
    ("kind", "arguments", "shapes"),
    [
        *((ActivationLayer, (name,), SEQUENCES) for name in ACTIVATIONS),
        *((FCLayer, (6, 3), shapes) for shapes in (ROWS, SEQUENCES[::2], [(2, 3, 6)])),
        *((BatchNorm, (6, 0.01), shapes) for shapes in (ROWS, SEQUENCES[::2], IMAGES)),
        *((LayerNorm, (6,), shapes) for shapes in (ROWS, SEQUENCES)),
        *((GlobalAvgPool, (), shapes) for shapes in (SEQUENCES, IMAGES)),
        *((pool, size, IMAGES) for pool in (MaxPool2D, AvgPool2D) for size in [(2,), ((3, 2), 1)]),
        *((MultiHeadAttention, (6, 2, causal), SEQUENCES) for causal in (False, True)),
        (MultiHeadAttention, (6, 6), SEQUENCES),
        *((LSTM, (6, 4, last_only), SEQUENCES) for last_only in (False, True)),
        (Conv2D, (6, 2, (3, 2), (2, 1), (1, 2)), IMAGES),
        (PositionEmbedding, (7, 6), SEQUENCES),
        (Dropout, (0.5,), ROWS),
        (Flatten, (), IMAGES[:1]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_layer_at_any_batch_and_length(kind, arguments, shapes, dtype, export):
    net = scrambled(kind(*arguments), dtype=dtype)
    net.predict(normal(2, *shapes[0]))
    export(net).check(*(3 * normal(rows, *shape) for shape in shapes for rows in (1, 9)))


@both_dtypes
@pytest.mark.parametrize("kind", KINDS)
def test_trained_networks_even_straight_from_a_file(kind, dtype, export, tmp_path):
    net, x = trained(kind, dtype)
    net.save(tmp_path / "net")
    for each in (net, xpnn.load(tmp_path / "net", device="cpu")):
        export(each).check(x, x[:1], *([x[:, :2]] if kind is sequences else []))


def test_the_shapes_that_are_declared(export):
    assert export(mlp()).shapes == [["batch", 4], ["batch", 2]]
    assert export(mlp(), (None, 4)).shapes == [["batch", "length", 4], ["batch", "length", 2]]
    assert export(trained(images)[0]).shapes == [["batch", 2, 8, 9], ["batch", 3]]
    assert export(trained(sequences)[0]).shapes == [["batch", "length"], ["batch", 3]]
    assert export(scrambled(FCLayer(3, 2), LSTM(2, 5))).shapes[0] == ["batch", "length", 3]
    assert export(scrambled(BatchNorm(3), Conv2D(3, 1, 1), GlobalAvgPool())).shapes == [
        ["batch", 3, "height", "width"],
        ["batch", 1],
    ]


@pytest.mark.parametrize(("width", "shape"), [(4, (1, 4)), (4, (2, 2)), (1, ())])
def test_samples_are_reshaped_as_predict_reshapes_them(width, shape, export):
    net = mlp(width, 3, 2, compiled=False)
    export(net, shape).check(normal(5, *shape))
    export(net).check(normal(5, *shape))


def test_tokens_and_lengths_out_of_range_fail_there_too(export):
    exported = export(scrambled(Embedding(5, 2), PositionEmbedding(3, 2)))
    exported.check(np.array([[0, 4, 2]]))
    for tokens in ([-1], [5], [0, 0, 0, 0]):
        with pytest.raises(Exception, match=r"running (Gather|Add) node"):
            exported(np.array([tokens]))


def test_what_cannot_be_exported_is_named_and_writes_nothing(export, tmp_path):
    class Doubled(FCLayer):
        def backward(self, error, lr):
            return 2 * super().backward(error, lr)

    for layer in (TextbookDense(np.eye(2)), Doubled(2, 2), ActivationLayer(np.sin, np.cos)):
        with pytest.raises(TypeError, match=rf"cannot export {type(layer).__name__}\(.*your own"):
            export(Network([FCLayer(2, 2), Residual(layer)]))
    with pytest.raises(ValueError, match="pass input_shape"):
        export(Network([Flatten(), FCLayer(4, 2)]))
    for shape in [(5,), (None, 5)]:
        with pytest.raises(ValueError, match="cannot take"):
            export(mlp(), shape)
    assert not list(tmp_path.iterdir())


@both_dtypes
@pytest.mark.filterwarnings("ignore:Values far outside", "ignore:Stochastic Optimizer")
def test_an_estimators_network_bends_and_holds(export, dtype):
    x = normal(200, 3).astype(dtype)
    y = np.exp(x[:, 1])
    x[::7, 0], x[::11, 0] = -9999, -8888
    net = xpnn.MLPRegressor(max_iter=30, random_state=0).fit(x, y).network_
    export(net).check(x, x * 1e4)
