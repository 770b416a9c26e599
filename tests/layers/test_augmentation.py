"""Random crops and flips, against slices of the images."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import chisquare

import xpnn
from tests.layers.test_images import Traced
from tests.support import Spy, assert_same_weights, both_paths, fit, in_parts, normal
from xpnn import Conv2D, Network, RandomCrop, RandomFlip


def crops(x, size, padding):
    """Every one that could be drawn, as (choice, n, channels, height, width)."""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(2, 3))
    return np.moveaxis(windows, (2, 3), (0, 1)).reshape(-1, *x.shape[:2], *size)


def flips(x, *axes):
    return np.stack([np.flip(x, some) for some in axes])


CASES = {
    "crop": (lambda: RandomCrop((3, 4)), lambda x: crops(x, (3, 4), (0, 0))),
    "padded crop": (lambda: RandomCrop((4, 7), (1, 2)), lambda x: crops(x, (4, 7), (1, 2))),
    "flip": (RandomFlip, lambda x: flips(x, (), 3)),
    "upside down": (lambda: RandomFlip(False, True), lambda x: flips(x, (), 2)),
    "both flips": (lambda: RandomFlip(vertical=True), lambda x: flips(x, (), 2, 3, (2, 3))),
}


def numbered(count, channels):
    """Each pixel holds its own place, from one."""
    return np.arange(1.0, count * channels * 20 + 1).reshape(count, channels, 4, 5)


def chosen(outputs, choices):
    matches = (outputs == choices).all(axis=(2, 3, 4))
    assert (matches.sum(axis=0) == 1).all()
    return matches.argmax(axis=0)


@both_paths
@pytest.mark.parametrize(("name", "channels"), [*product(CASES, [3]), ("padded crop", 17)])
def test_each_image_gets_its_own_even_draw_and_its_gradient_goes_back(name, channels, compiled):
    (make, every), x = CASES[name], numbered(300, channels)
    before, after, unchanged = Spy(), Spy(), xpnn.MaxPool2D(1)  # which puts the channels last
    layers = [before, *[unchanged] * (channels > 3), make(), after]
    net, choices = Network(layers, "mse", seed=0, compiled=compiled, device="cpu"), every(x)
    with in_parts(2):
        fit(net, x, normal(*choices.shape[1:]), 2, len(x), shuffle=False)
    first, second = (chosen(output, choices) for output in after.inputs[-2:])
    pairs = np.bincount(first * len(choices) + second, minlength=len(choices) ** 2)
    assert chisquare(pairs).pvalue > 1e-3

    expected = np.zeros(1 + x.size, np.float32)
    expected[after.inputs[-1].astype(int)] = after.errors[-1]
    assert_array_equal(before.errors[-1].ravel(), expected[1:])


@both_paths
def test_prediction_takes_the_middle_and_flips_nothing(compiled):
    x = numbered(3, 2)
    for layer, expected in [
        (RandomFlip(vertical=True), x),
        (RandomCrop((4, 5), padding=2), x),
        (RandomCrop((1, 3)), x[:, :, 1:2, 1:4]),
        (RandomCrop((6, 5), padding=1), np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])),
    ]:
        assert_array_equal(Network([layer], compiled=compiled, device="cpu").predict(x), expected)


def test_the_seed_decides_the_draws_on_every_path():
    def draws(seed, compiled=True, wrap=list):
        layers = wrap([RandomCrop(4, padding=1), RandomFlip()])
        net = Network(layers, seed=seed, compiled=compiled, device="cpu")
        return net.predict(numbered(40, 2), training=True)

    assert_array_equal(draws(0), draws(0, compiled=False))
    assert_array_equal(draws(0), draws(0, wrap=lambda layers: [Traced(layers)]))
    assert (draws(0) != draws(1)).any()


def test_training_resumes_to_the_same_bits(tmp_path):
    def network():
        return Network([RandomCrop(4, 1), RandomFlip(), Conv2D(2, 1, 4)], "mse", seed=0)

    whole, half, x, y = network(), network(), normal(40, 2, 4, 5), normal(40, 1, 1, 1)
    fit(whole, x, y, 4)
    fit(half, x, y, 2)
    half.save(tmp_path / "half.safetensors")
    fit(resumed := xpnn.load(tmp_path / "half.safetensors"), x, y, 2)
    assert_same_weights(resumed, whole)


def test_a_crop_must_fit():
    with pytest.raises(ValueError, match=r"the crop, \(7, 7\), is larger than the image"):
        RandomCrop(7, padding=1)(numbered(1, 1))
