import copy
import gc
import pickle
import re
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import (
    DeclaredDense,
    assert_close,
    assert_same_weights,
    fit,
    mlp,
    normal,
    regression,
    weights_of,
)
from xpnn import ActivationLayer, Adam, CosineDecay, FCLayer, Network

X, Y = regression()


def test_both_spellings_build_the_same_compiled_network(capsys):
    net = Network(seed=0)
    for layer in (FCLayer(4, 7), ActivationLayer(xpnn.tanh, xpnn.tanh_deriv), FCLayer(7, 2)):
        net.add_layer(layer)
    net.set_loss(xpnn.mse, xpnn.mse_deriv)
    assert fit(net, X, Y).loss == fit(mlp(), X, Y).loss
    net.summary()
    assert "Python" not in capsys.readouterr().out


def test_a_new_layer_or_loss_takes_effect_after_training():
    net = mlp()
    fit(net, X, Y)
    before = net.predict(X)
    net.set_loss("mae")
    assert_close(net.evaluate(X, Y), np.abs(before - Y).mean(), "float32")
    net.add_layer(ActivationLayer("relu"))
    assert_array_equal(net.predict(X), np.maximum(before, 0))
    net.add_layer(FCLayer(2, 2))
    added = net.layers[-1].weights.copy()
    fit(net, X, Y)
    assert not np.array_equal(net.layers[-1].weights, added)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_copy_is_separate_and_goes_on_bit_for_bit(clone, loss, trained):
    net = mlp(dropout=0.2, loss=loss, seed=None)
    net.add_layer(DeclaredDense(normal(2, 2)))
    net.add_layer(ActivationLayer(np.sin, np.cos))
    net.layers[0].forward(X)
    if trained:
        fit(net, X, Y > 0, optimizer=Adam(CosineDecay(0.01, 20)))
    twin, before = clone(net), weights_of(net)
    curves = fit(twin, X, Y > 0, metrics=["accuracy"]).curves
    assert_array_equal(weights_of(net), before)
    assert fit(net, X, Y > 0, metrics=["accuracy"]).curves == curves
    assert_same_weights(twin, net)


def test_a_network_does_not_hold_on_to_the_data():
    net, x = mlp(), X.copy()
    fit(net, x, Y, validation=0.2)
    net.predict(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_summary_gives_shapes_counts_and_what_runs_in_python(capsys):
    net = mlp(784, 100, 10, loss="cross_entropy")
    net.add_layer(DeclaredDense(normal(10, 3)))
    net.summary()
    _, dense, tanh, _, own, total = capsys.readouterr().out.splitlines()
    assert re.search(r"FCLayer\(784, 100\) +\(n, 100\) +78,500$", dense)
    assert re.search(r"tanh.* +\(n, 100\) +0$", tanh)
    assert re.search(r"DeclaredDense.* +\(n, 3\) +33 .*Python", own)
    assert re.search(r"79,543 parameters.*float32.*cross_entropy", total)


def test_summary_takes_the_input_shape_where_no_layer_gives_it(capsys):
    net = Network([xpnn.Flatten(), FCLayer(6, 2)])
    net.summary()
    assert "?" in capsys.readouterr().out
    net.summary((2, 3))
    assert "(n, 6)" in capsys.readouterr().out


def test_devices():
    assert mlp(device="cpu").to("cpu").device == "cpu"
    assert xpnn.get_array_module(X) is np
    with pytest.raises(xpnn.DeviceError):
        mlp(device="cuda:99")
