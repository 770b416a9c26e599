"""Bad input to the image and sequence layers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import both_paths, fit, normal, weights_of
from xpnn import BatchNorm, Conv2D, Embedding, FCLayer, Network, Residual

# A layer, a sample's shape, and what the message must hold besides both of those.
WRONG_SHAPES = {
    "flat images": (lambda: Conv2D(3, 4, 3), (48,), "(n, 3, height, width)"),
    "no channel axis": (lambda: Conv2D(1, 4, 3), (8, 9), "x[:, None]"),
    "channel count": (lambda: Conv2D(3, 4, 3), (2, 8, 9), "(n, 3, height, width)"),
    "channels last": (lambda: Conv2D(3, 4, 3), (8, 9, 3), "channels-last"),
    "large kernel": (lambda: Conv2D(1, 4, (3, 7)), (1, 8, 6), "(3, 7), is larger"),
    "large padded kernel": (lambda: Conv2D(1, 4, 7, 3, 1), (1, 4, 9), "padding of (1, 1)"),
    "large pool": (lambda: xpnn.MaxPool2D(5), (2, 4, 9), "(5, 5), is larger"),
    "pool of rows": (lambda: xpnn.AvgPool2D(2), (12,), "(n, channels, height, width)"),
    "global pool of rows": (xpnn.GlobalAvgPool, (12,), "(n, channels, height, width)"),
    "batch norm's width": (lambda: BatchNorm(5), (6,), "last axis of 5"),
    "batch norm, channels last": (lambda: BatchNorm(3), (8, 9, 3), "channels-last"),
    "layer norm's width": (lambda: xpnn.LayerNorm(5), (5, 6), "last axis of 5"),
    "long sequence": (lambda: xpnn.PositionEmbedding(4, 6), (5, 6), "too long"),
    "positions' width": (lambda: xpnn.PositionEmbedding(4, 6), (4, 7), "(n, length, 6)"),
    "attention on rows": (lambda: xpnn.MultiHeadAttention(6, 2), (6,), "(n, length, 6)"),
    "attention's width": (lambda: xpnn.MultiHeadAttention(6, 2), (6, 4), "(n, length, 6)"),
    "lstm on rows": (lambda: xpnn.LSTM(6, 2), (6,), "(n, length, 6)"),
    "lstm's width": (lambda: xpnn.LSTM(6, 2), (6, 4), "(n, length, 6)"),
    "skip's width": (lambda: Residual(FCLayer(6, 4)), (6,), "give (n, 4)"),
    "skip that would broadcast": (lambda: Residual(FCLayer(6, 1)), (6,), "give (n, 1)"),
    "skip's image": (lambda: Residual(Conv2D(2, 2, 3)), (2, 5, 6), "give (n, 2, 3, 4)"),
    "inside a block": (lambda: Residual([Residual(FCLayer(4, 4))]), (6,), "expected 4 inputs"),
}
WAYS_IN = {
    "alone": lambda layer, x: layer.forward(x),
    "predict": lambda layer, x: Network([layer]).predict(x),
    "fit": lambda layer, x: fit(Network([layer], "mse"), x, np.zeros(len(x))),
}
every_way_in = pytest.mark.parametrize("run", WAYS_IN.values(), ids=WAYS_IN)


@every_way_in
@pytest.mark.parametrize(("make", "sample", "words"), WRONG_SHAPES.values(), ids=WRONG_SHAPES)
def test_a_wrong_shape_names_the_layer_and_both_shapes(run, make, sample, words):
    with pytest.raises(ValueError, match="cannot take an input") as caught:
        run(make(), np.ones((2, *sample)))
    for expected in (repr(make()), f", {', '.join(map(str, sample))})", words):
        assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: xpnn.MultiHeadAttention(10, 4), "MultiHeadAttention.*4 heads .* width of 10"),
        (lambda: Conv2D(1, 2, 0), "kernel_size"),
        (lambda: Conv2D(1, 2, (3, 3, 3)), "kernel_size"),
        (lambda: Conv2D(1, 2, 3, stride=0), "stride"),
        (lambda: Conv2D(1, 2, 3, padding=-1), "padding"),
        (lambda: Conv2D(1, 2, 3, padding="full"), "padding"),
        (lambda: xpnn.MaxPool2D(2, 0), "stride"),
        (lambda: BatchNorm(3, momentum=1.5), "momentum"),
        (lambda: xpnn.LayerNorm(3, eps=0), "eps"),
        (lambda: Embedding(2**24 + 1, 1), "at most 16,777,216"),
        (lambda: Residual([FCLayer]), "instances of"),
    ],
)
def test_bad_settings_are_refused_at_once(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@every_way_in
@pytest.mark.parametrize("token", [7, -1, 2.5, 2**40])
@pytest.mark.parametrize("place", ["first", "in a block"])
def test_a_token_out_of_range_is_refused(run, token, place):
    layer = Embedding(7, 1) if place == "first" else Residual(Embedding(7, 1), Embedding(9, 1))
    with pytest.raises(ValueError, match=r"(?s)Embedding\([79], 1\).*from 0 to [68]"):
        run(layer, np.array([[3], [token]]))


@pytest.mark.parametrize("first", [xpnn.Flatten, xpnn.Dropout])
def test_tokens_are_checked_behind_a_layer_that_hands_them_on(first):
    with pytest.raises(ValueError, match="from 0 to 6"):
        Network([first(), Embedding(7, 1)]).predict([[1, 2], [9, 1]])


def test_a_bad_token_in_the_last_row_is_found_before_any_step():
    net = Network([Embedding(7, 3), FCLayer(3, 7)], "cross_entropy")
    x, before = np.ones((100, 4), int), weights_of(net)
    x[-1, -1] = 7
    with pytest.raises(ValueError, match="row 99"):
        fit(net, x, np.ones_like(x), shuffle=False)
    assert_array_equal(weights_of(net), before)


@both_paths
def test_batch_norm_survives_a_last_batch_of_one_row(compiled):
    x, norm = 5 + 2 * normal(9, 3), BatchNorm(3, momentum=1)
    net = Network([norm, FCLayer(3, 1)], "mse", compiled=compiled)
    assert np.isfinite(fit(net, x, x[:, 0], batch_size=8, shuffle=False).loss).all()
    assert norm.running_mean == pytest.approx(x[:8].mean(axis=0), rel=1e-5)
    assert norm.running_var == pytest.approx(x[:8].var(axis=0, ddof=1), rel=1e-5)
