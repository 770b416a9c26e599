"""What networks of the image, sequence and residual layers do as a whole."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import Spy, both_paths, fit, in_parts, normal, weights_of
from xpnn import ActivationLayer, BatchNorm, Conv2D, Dropout, FCLayer, Network, Residual, datasets


def lenet():
    layers = [Conv2D(1, 6, 5), ActivationLayer("relu"), xpnn.MaxPool2D(2)]
    layers += [Conv2D(6, 16, 5), ActivationLayer("relu"), xpnn.MaxPool2D(2), xpnn.Flatten()]
    layers += [FCLayer(256, 120), ActivationLayer("relu"), FCLayer(120, 10)]
    return Network(layers, "cross_entropy", device="cpu", seed=0)


def test_lenet_reads_mnist(data_folder):
    x, y, x_test, y_test = datasets.load_mnist(data_folder / datasets.MNIST_FOLDER)
    net = lenet()
    for epochs, rate in ((4, 2e-3), (1, 2e-4)):
        fit(net, x.reshape(-1, 1, 28, 28), y, epochs, 64, optimizer=xpnn.Adam(rate))
    accuracy = np.mean(net.predict(x_test.reshape(-1, 1, 28, 28)).argmax(axis=1) == y_test)
    print(f"{accuracy:.2%}")
    assert accuracy >= 0.988


def language_model():
    layers = [xpnn.Embedding(9, 32), xpnn.MultiHeadAttention(32, 4), xpnn.LSTM(32, 16, True)]
    return Network(layers, device="cpu")


@pytest.mark.parametrize(("make", "sample"), [(lenet, (1, 28, 28)), (language_model, (40,))])
def test_predictions_memory_does_not_grow_with_the_rows(make, sample):
    def peak_beside_the_output(net, rows):
        x = np.ones((rows, *sample), np.uint8)
        tracemalloc.start()
        try:
            size = net.predict(x).nbytes
            return tracemalloc.get_traced_memory()[1] - size
        finally:
            tracemalloc.stop()

    make().predict(np.ones((1000, *sample), np.uint8))  # compiles
    few, many = peak_beside_the_output(make(), 1000), peak_beside_the_output(net := make(), 10_000)
    assert 100_000 < many < 2 * few  # the buffers of a whole batch, and of a shorter last one
    assert peak_beside_the_output(net, 10_000) < 500_000  # which are kept


def test_skips_keep_the_gradient_alive():
    def size_at_the_input(wrap):
        spy = Spy()
        blocks = [wrap([FCLayer(16, 16), ActivationLayer("sigmoid")]) for _ in range(30)]
        layers = [spy, *(layer for block in blocks for layer in block), FCLayer(16, 1)]
        fit(Network(layers, "mse", seed=0), normal(16, 16), normal(16, 1), epochs=1)
        return np.abs(spy.errors[0]).mean()

    assert size_at_the_input(list) < 1e-12
    assert size_at_the_input(lambda block: [Residual(block)]) > 1e-3


@both_paths
@pytest.mark.parametrize("shape", [(8, 50), (4, 5, 6, 7)], ids=["rows", "images"])
def test_dropout_in_nested_blocks_masks_the_gradient_as_it_did_the_output(compiled, shape):
    before, after, x = Spy(), Spy(), 1 + normal(*shape) ** 2
    block = Residual([Residual(Dropout(0.5)), Dropout(0.75)])
    net = Network([before, block, after], "mse", dtype="float64", seed=0, compiled=compiled)
    fit(net, x, np.zeros(shape), shuffle=False)

    # x + (x + 2x or 0) * (4 or 0), with all three outcomes only if the two masks differ.
    factors = np.array(after.inputs) / x
    assert set(factors.round(9).flat) == {1, 5, 13}
    assert factors.mean() == pytest.approx(3, abs=0.5)
    assert (factors[0] != factors[1]).any()
    assert_allclose(before.errors, factors * after.errors, rtol=1e-12)
    assert_allclose(net.predict(x), 3 * x, rtol=1e-12)


def small_resnet(**options):
    main = [Conv2D(2, 5, 3, 2, 1), BatchNorm(5), ActivationLayer("tanh"), Dropout(0.2)]
    layers = [Residual(main, Conv2D(2, 5, 1, 2)), xpnn.GlobalAvgPool(), FCLayer(5, 1)]
    return Network(layers, "mse", dtype="float64", seed=0, **options), normal(45, 2, 6, 7)


def small_sequence_model(**options):
    layers = [xpnn.Embedding(5, 6), xpnn.PositionEmbedding(9, 6)]
    layers += [Residual([xpnn.LayerNorm(6), xpnn.MultiHeadAttention(6, 2, True), Dropout(0.2)])]
    net = Network([*layers, xpnn.LSTM(6, 1, True)], "mse", dtype="float64", seed=0, **options)
    return net, np.random.default_rng(0).integers(5, size=(45, 7))


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("make", [small_resnet, small_sequence_model])
def test_many_compiled_steps_equal_the_reference_and_can_be_resumed(make, parts):
    (whole, x), (halves, _), (reference, _) = make(), make(), make(compiled=False)
    with in_parts(parts):
        for net, epochs in ((whole, 4), (halves, 2), (halves, 2), (reference, 4)):
            fit(net, x, normal(45, 1), epochs, 8, optimizer=xpnn.SGD(0.05, momentum=0.9))
    assert_array_equal(weights_of(halves), weights_of(whole))
    assert_allclose(weights_of(whole), weights_of(reference), atol=1e-12)


def test_only_training_moves_running_statistics():
    (net, x), (watched, _), y = small_resnet(), small_resnet(), normal(45, 1)
    fit(net, x, y)
    fit(watched, x, y, validation=(100 * x, y))
    watched.predict(100 * x)
    watched.evaluate(100 * x, y)
    assert_array_equal(weights_of(watched), weights_of(net))


def test_weight_decay_spares_running_statistics():
    x, norm = 3 + normal(16, 2), BatchNorm(2, momentum=1)
    fit(Network([norm], "mse"), x, x, optimizer=xpnn.AdamW(0.1, weight_decay=1))
    assert_allclose(norm.running_mean, x.mean(axis=0), rtol=1e-5)


@pytest.mark.parametrize("layer", [BatchNorm, xpnn.LayerNorm])
def test_normalising_is_not_spoilt_by_a_large_mean(layer):
    x, after = 1000 + normal(300, 300), Spy()
    fit(Network([layer(300), after], "mse"), x, x, 1, 300)
    assert_allclose(after.inputs[0].std(axis=int(layer is not BatchNorm)), 1, atol=1e-3)


def test_causal_attention_ignores_the_future_however_large():
    net, x = Network([xpnn.MultiHeadAttention(6, 2, causal=True)], seed=0), normal(3, 21, 6)
    before = net.predict(x)
    x[:, 10:] *= 1e6
    after = net.predict(x)
    assert_array_equal(after[:, :10], before[:, :10])
    assert np.isfinite(after).all()
