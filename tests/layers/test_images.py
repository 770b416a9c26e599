"""Dilation, groups, named padding, `Conv1D` and upsampling, against PyTorch on odd shapes."""

import pickle
from random import Random

import numpy as np
import pytest

import xpnn
from tests.layers.twins import check_alone, check_compiled, scrambled
from tests.support import assert_close, normal
from xpnn import AvgPool2D, Conv1D, Conv2D, MaxPool2D, Network, Upsample2D

WIDTHS = (1, 2, 3, 7, 16, 19, 33)


def pair(random, least, most):
    return random.randint(least, most), random.randint(least, most)


def convolution(random, groups, channels, filters):
    kernel, stride, dilation = pair(random, 1, 4), pair(random, 1, 3), pair(random, 1, 3)
    padding = random.choice(["same", "same", "valid", pair(random, 0, 2), pair(random, 0, 7)])
    spans = (1, 1) if padding == "same" else (np.subtract(kernel, 1) * dilation + 1).tolist()
    layer = Conv2D(groups * channels, groups * filters, kernel, stride, padding, dilation, groups)
    return layer, (groups * channels, *(span + random.randint(0, 12) for span in spans))


def sequence_convolution(random):
    groups, channels, filters = random.choice([(1, 5, 19), (1, 16, 2), (3, 2, 5), (19, 1, 1)])
    kernel, stride, dilation = random.randint(1, 6), *pair(random, 1, 3)
    padding = random.choice(["same", "causal", "valid", random.randint(0, 4)])
    span = 1 if padding in ("same", "causal") else (kernel - 1) * dilation + 1
    layer = Conv1D(groups * channels, groups * filters, kernel, stride, padding, dilation, groups)
    return layer, (span + random.choice([0, 1, 9, 600]), groups * channels)


def pool(random):
    size = pair(random, 1, 5)
    padding = random.choice(["same", tuple(random.randint(0, side // 2) for side in size)])
    layer = random.choice([MaxPool2D, AvgPool2D])(size, pair(random, 1, 4), padding)
    return layer, (random.choice(WIDTHS), *(side + random.randint(0, 6) for side in size))


def upsampling(random):
    layer = Upsample2D(pair(random, 1, 4), random.choice(["nearest", "bilinear"]))
    return layer, (random.choice(WIDTHS), *pair(random, 1, 6))


def large_groups(random):
    """Large enough for wide groups to go by tiles."""
    groups, width, kernel = random.choice([(2, 16, 3), (5, 4, 3), (3, 2, (2, 4))])
    layer = Conv2D(groups * width, groups * width, kernel, padding="same", groups=groups)
    return layer, (groups * width, 23, 24)


def dilated_tiles(random):
    layer = Conv2D(8, 9, 3, 1, random.choice(["same", pair(random, 0, 7)]), pair(random, 2, 3))
    return layer, (8, *pair(random, 27, 30))


LARGE = {"large groups": large_groups, "dilated tiles": dilated_tiles}
KINDS = {
    "dilated": lambda random: convolution(random, 1, *random.choices(WIDTHS, k=2)),
    "grouped": lambda random: convolution(
        random, random.choice([2, 3, 11]), *random.choices(WIDTHS[:5], k=2)
    ),
    "depthwise": lambda random: convolution(random, random.choice(WIDTHS[1:]), 1, 1),
    **LARGE,
    "sequences": sequence_convolution,
    "pools": pool,
    "upsampling": upsampling,
}


def cases(kind, count):
    random = Random(kind)
    for seed in range(count):
        layer, shape = KINDS[kind](random)
        x = normal(random.choice([1, 2, 5]), *shape, seed=100 + seed).astype(np.float32)
        print(layer, x.shape)  # shown if it fails
        yield layer, x.astype(float)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(torch, kind):
    for number, (layer, x) in enumerate(cases(kind, 4 if kind in LARGE else 12)):
        check_alone(torch, layer, x)
        dtype = "float64" if number % 5 == 4 else "float32"
        check_compiled(torch, [layer], x, dtype, parts=1 + number % 3)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_same_padding_of_an_even_kernel_is_pytorchs(torch):
    (layer,), x = scrambled([Conv2D(2, 3, (2, 4), 1, "same", (3, 1))]), normal(2, 2, 5, 6)
    arrays = map(torch.tensor, (x, layer.weights.astype(float), layer.bias.astype(float)))
    expected = torch.nn.functional.conv2d(*arrays, padding="same", dilation=(3, 1))
    assert_close(layer.forward(x), expected.numpy(), float)


def test_a_causal_convolution_sees_no_later_step():
    net, x = Network([Conv1D(2, 3, 3, padding="causal", dilation=2)], seed=0), normal(1, 9, 2)
    changed = net.predict(x + (np.arange(9) == 3)[:, None]) != net.predict(x)
    assert np.flatnonzero(changed.any(axis=(0, 2))).tolist() == [3, 5, 7]


def test_a_depthwise_gradient_over_many_pixels_stays_exact():
    """Equal terms all round the same way, so a plain float32 sum would be off by 1e-3."""
    net = Network([layer := Conv1D(2, 2, 1, groups=2)], "mse", device="cpu")
    layer.weights, x = np.zeros((2, 1, 1)), np.full((1, 200_000, 2), 0.1)
    net.step(x, np.full(x.shape, 7.0), xpnn.SGD(1.0))
    np.testing.assert_allclose(layer.weights, 0.7, rtol=1e-5)


def stack():
    return [
        Conv2D(4, 4, 3, 2, "same", 2, groups=4),
        Upsample2D(2, "bilinear"),
        Conv2D(4, 6, 2, padding="same", groups=2),
        MaxPool2D(3, 2, 1),
        Upsample2D((1, 2)),
        AvgPool2D(2, 1, "same"),
    ]


class Traced(xpnn.BaseLayer):
    def __init__(self, layers):
        self.inner = layers

    def forward(self, x):
        for layer in self.inner:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("make", "shape"),
    [(stack, (4, 7, 6)), (lambda: [Conv1D(4, 6, 2, 1, "causal", 2, 2)], (7, 4))],
    ids=["images", "sequences"],
)
def test_in_traced_code_files_and_summaries(make, shape, tmp_path, capsys):
    x = normal(5, *shape)
    plain, traced = (Network(scrambled(make()), "mse", device="cpu") for _ in range(2))
    traced = Network([Traced(traced.layers)], "mse", device="cpu")
    y = normal(*plain.predict(x).shape, seed=1)
    for net in (plain, traced):
        net.step(x, y, xpnn.SGD(0.5))
    assert_close(traced.predict(x), plain.predict(x), "float32")

    plain.save(tmp_path / "net.safetensors")
    for twin in (xpnn.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(plain))):
        assert repr(list(twin.layers)) == repr(make())
        np.testing.assert_array_equal(twin.predict(x), plain.predict(x))
    table = plain.summary(shape) or capsys.readouterr().out
    assert repr(plain.layers[0]) in table
    assert f"(n, {', '.join(map(str, y.shape[1:]))})" in table


def test_settings_can_be_edited_unless_they_shape_the_weights():
    net, x = Network([layer := Conv2D(4, 4, 3, groups=2)], seed=0), normal(2, 4, 7, 7)
    net.predict(x)
    layer.dilation, layer.padding = 2, "same"
    twin = Network([Conv2D(4, 4, 3, 1, 2, 2, 2)], seed=0)
    np.testing.assert_array_equal(net.predict(x), twin.predict(x))
    with pytest.raises(AttributeError, match="sets the shape of its weights"):
        layer.groups = 4


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Conv2D(4, 6, 3, groups=4), "must divide both"),
        (lambda: Conv2D(4, 6, 3, dilation=0), "dilation"),
        (lambda: Conv2D(4, 6, 3, padding="causal"), "choose from 'valid', 'same'"),
        (lambda: MaxPool2D(2, padding=2), "at most half its size"),
        (lambda: Upsample2D(1.5), "whole number"),
        (lambda: Upsample2D(2, "cubic"), "choose from 'nearest', 'bilinear'"),
        (lambda: Conv2D(1, 1, 3, dilation=3)(normal(1, 1, 6, 9)), r"dilated to \(7, 7\)"),
        (lambda: Conv1D(2, 1, 3, dilation=2)(normal(1, 4, 2)), "spans 5 steps"),
        (lambda: Conv1D(2, 1, 3)(normal(1, 2, 9)), "looks channels-first"),
        (lambda: Conv1D(1, 1, 3)(normal(2, 9)), r"x\[:, :, None\]"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
