"""NaN and infinity come out wherever plain NumPy or PyTorch has them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.kernels.fenced import Stage
from tests.support import ACTIVATIONS, Rig, both_paths, fit, mlp, normal
from xpnn.backend.spatial import Pool, Unpool
from xpnn.backend.views import Window
from xpnn_kernels.formulas import activations, dropout

both_faults = pytest.mark.parametrize("bad", [np.nan, np.inf])


def pixels(rows):
    x = normal(rows, 200)
    x[:, 0] = 0
    return np.float32(x * (x > 1))


@both_faults
@pytest.mark.parametrize("rows", [1, 2, 9, 500])
def test_a_weight_that_is_spoilt_between_predictions(rows, bad):
    net, x = mlp(200, 128), pixels(rows)
    for _ in range(5):  # a shape that comes often gets a quicker path
        expected = net.predict(x)
    net.layers[0].weights[0, 70] = bad
    expected[:, 70] = np.nan
    assert_allclose(net.predict(x), expected, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 500])
def test_a_bad_weight_behind_a_dead_unit_reaches_the_loss(rows):
    net, x = mlp(200, 128, 100, activation="relu"), pixels(rows)
    net.layers[0].bias[...] = -100
    net.layers[2].weights[5, 5] = np.nan
    assert np.isnan(net.evaluate(x, np.zeros((rows, 100))))


@both_faults
@pytest.mark.parametrize("batch_size", [1, 64])
def test_fit_refuses_a_bad_weight_that_only_zeros_meet(batch_size, bad):
    net = mlp(200, 128)
    net.layers[0].weights[0, 70] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        fit(net, pixels(64), np.zeros((64, 128)), batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_fit_finds_a_bad_error_that_only_zeros_meet(batch_size):
    net = mlp(200, 128)
    net.set_loss(lambda y, output: 0.0, lambda y, output: output * np.nan)
    with pytest.raises(xpnn.DivergenceError):
        fit(net, np.zeros((64, 200)), np.zeros((64, 128)), 1, batch_size)


@pytest.mark.parametrize("count", [1, 16], ids=["by patches", "by tiles"])
def test_a_bad_filter_spoils_a_blank_image(count):
    layer = xpnn.Conv2D(8, 8, 3, padding=1)
    net, expected = xpnn.Network([layer], seed=0), np.zeros((count, 8, 8, 8))
    layer.weights[2, 1, 0, 0] = expected[:, 2] = np.nan
    assert_array_equal(net.predict(np.zeros(expected.shape)), expected)


@both_paths
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_nan(name, compiled):
    rig = Rig("float32")
    out, result = rig.output((1, 3), start=0)
    rig.ops.map(
        activations.ACTIVATIONS[name].forward, rig.input(np.full((1, 3), np.nan)), out=[out]
    )
    rig.run(1, compiled)
    assert np.isnan(result).all()


@both_paths
def test_dropout_keeps_nan_as_pytorch_does(torch, compiled):
    x, stage = [[np.nan, np.inf, 1.0]], Stage("float32")
    ops = stage.ops
    zero, most = ops.scalar(0, np.uint32), ops.scalar(2**32 - 1, np.uint32)
    columns, per_row = ops.constant([0, 1, 2], np.uint32), [zero, zero, most, ops.scalar(2)]
    ops.map(dropout.dropout, stage.given(x), columns, per_row=per_row, out=[stage.output(1, 3)])
    stage.rig.run(1, compiled)
    assert_array_equal(stage.results[0], torch.nn.functional.dropout(torch.tensor(x), 1 - 1e-9))


@both_paths
def test_a_relu_and_a_maximum_pass_an_error_to_nan_as_pytorch_does(torch, compiled):
    x = torch.tensor([[[[1, np.nan, 5, -1], [2, -3, 4, 0]]]], requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(x.relu(), 2)
    pooled.backward(torch.ones(pooled.shape))

    stage = Stage("float32")
    ops, images = stage.ops, stage.given(x.detach().numpy().reshape(1, 2, 4, 1))
    y, error = ops.map(activations.relu, images), ops.empty(images.shape)
    ops.emit(pool := Pool(y, Window((2, 2), (2, 2)), True, stage.output(1, 1, 2, 1)))
    ops.emit(Unpool(pool, stage.given(np.ones(pool.out.shape)), error))
    ops.map(activations.relu_backward, error, y, out=[stage.output(*images.shape)])
    stage.rig.run(1, compiled)
    for result, expected in zip(stage.results, (pooled.detach(), x.grad), strict=True):
        assert_array_equal(result, expected.reshape(1, -1))
