"""Outputs, gradients and running statistics, alone and compiled, over seeded odd shapes."""

from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.layers.twins import check_alone, check_compiled, scrambled
from tests.support import DeclaredDense, Spy, assert_close, both_dtypes, normal
from xpnn import ActivationLayer, BatchNorm, Conv2D, FCLayer, LayerNorm, Residual

SIZES = (1, 2, 3, 5, 7, 16, 19, 33)
SHAPES_EACH = 12


def pair(random, least, most):
    return random.randint(least, most), random.randint(least, most)


def image_for(random, window):
    return random.choice(SIZES), *(max(1, side) + random.randint(0, 8) for side in window)


def convolution(random):
    kernel, padding = pair(random, 1, 5), pair(random, 0, 3)
    shape = image_for(random, np.subtract(kernel, 2 * np.array(padding)).tolist())
    return Conv2D(shape[0], random.choice(SIZES), kernel, pair(random, 1, 3), padding), shape


def convolution_by_tiles(random):
    channels, filters = (random.choice((8, 16, 19, 33)) for _ in range(2))
    return Conv2D(channels, filters, 3, 1, pair(random, 0, 3)), (channels, *pair(random, 23, 27))


def convolution_by_neighbours(random):
    kernel, stride, padding = pair(random, 2, 5), pair(random, 1, 2), pair(random, 0, 2)
    places = 44, random.choice([24, 27, 30])
    sides = (np.subtract(places, 1) * stride + kernel - 2 * np.array(padding)).tolist()
    channels = random.randint(1, 3)
    return Conv2D(channels, random.randint(1, 5), kernel, stride, padding), (channels, *sides)


def pool(kind, random):
    size = pair(random, 1, 4)
    return kind(size, random.choice([None, pair(random, 1, 4)])), image_for(random, size)


def sequence(random):
    return random.choice(SIZES), random.choice(SIZES)


def any_rank(random):
    return random.choice([sequence(random)[:1], sequence(random), image_for(random, (1, 1))])


def batch_norm(random):
    shape = any_rank(random)
    size = shape[0] if len(shape) == 3 else shape[-1]
    return BatchNorm(size, random.choice([1e-5, 0.1]), random.choice([0.1, 0.6, 1])), shape


def layer_norm(random):
    shape = *any_rank(random)[:-1], random.choice(SIZES[2:])
    return LayerNorm(shape[-1], random.choice([1e-5, 0.1])), shape


def positions(random):
    length, width = shape = sequence(random)
    return xpnn.PositionEmbedding(length + random.choice([0, 3]), width), shape


def attention(random):
    heads, each = random.randint(1, 5), random.choice(SIZES[:-1])
    layer = xpnn.MultiHeadAttention(heads * each, heads, causal=random.random() < 0.5)
    return layer, (random.choice(SIZES), heads * each)


def recurrent(kind, random):
    shape, last_only, both = sequence(random), random.random() < 0.4, random.random() < 0.4
    return kind(shape[1], random.choice(SIZES), last_only, both), shape


def nested_images(random):
    inputs, outputs, stride = random.choice(SIZES), random.choice(SIZES), random.randint(1, 2)
    inner = Residual([Conv2D(outputs, outputs, (3, 1), padding=(1, 0)), ActivationLayer("tanh")])
    main = [Conv2D(inputs, outputs, 3, stride, 1), ActivationLayer("tanh"), BatchNorm(outputs)]
    block = Residual([*main, inner], [BatchNorm(inputs), Conv2D(inputs, outputs, 1, stride)])
    return block, (inputs, *pair(random, 3, 8))


def nested_sequences(random):
    width = 3 * random.choice(SIZES[:5])
    inner = Residual([LayerNorm(width), xpnn.MultiHeadAttention(width, 3, causal=True)])
    block = Residual([inner, Residual(xpnn.LSTM(width, width))], shortcut=FCLayer(width, width))
    return block, (random.choice(SIZES), width)


def nested_users(random):
    width = random.choice(SIZES)
    inner = Residual([DeclaredDense(np.eye(width)), ActivationLayer("tanh")], shortcut=Spy())
    return Residual([FCLayer(width, width), inner, Residual([])]), (width,)


KINDS = {
    "convolution": convolution,
    "convolution by tiles": convolution_by_tiles,
    "convolution by neighbours": convolution_by_neighbours,
    "max pool": lambda random: pool(xpnn.MaxPool2D, random),
    "average pool": lambda random: pool(xpnn.AvgPool2D, random),
    "global pool of images": lambda random: (xpnn.GlobalAvgPool(), image_for(random, (1, 1))),
    "global pool of sequences": lambda random: (xpnn.GlobalAvgPool(), sequence(random)),
    "batch norm": batch_norm,
    "layer norm": layer_norm,
    "embedding": lambda random: (xpnn.Embedding(*sequence(random)), sequence(random)[:1]),
    "positions": positions,
    "attention": attention,
    "lstm": lambda random: recurrent(xpnn.LSTM, random),
    "GRU": lambda random: recurrent(xpnn.GRU, random),
    "nested images": nested_images,
    "nested sequences": nested_sequences,
    "nested users' layers": nested_users,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def cases(kind, count=SHAPES_EACH):
    random = Random(kind)
    for seed in range(count):
        layer, shape = KINDS[kind](random)
        rows = random.choice([3, 4, 9] if kind == "batch norm" else [1, 2, 3, 7])
        if layer.takes_tokens:
            x = np.random.default_rng(seed).integers(layer.count, size=(rows, *shape))
        else:
            x = normal(rows, *shape, seed=seed).astype(np.float32).astype(float)
        print(layer, x.shape)  # shown if it fails
        yield layer, x


@every_kind
def test_alone(torch, kind):
    for layer, x in cases(kind):
        check_alone(torch, layer, x)


@both_dtypes
@every_kind
def test_compiled(torch, kind, dtype):
    for number, (layer, x) in enumerate(cases(kind)):
        check_compiled(torch, [layer], x, dtype, parts=(1, 2, 1, 3)[number % 4])


@every_kind
def test_against_finite_differences(kind):
    layer, x = min(cases(kind, 4), key=lambda case: abs(case[1].size - 100))
    assert xpnn.check_gradients(*scrambled([layer]), x)


def lenet_like():
    layers = [Conv2D(3, 6, 5, padding=1), ActivationLayer("relu"), xpnn.MaxPool2D(2)]
    layers += [Conv2D(6, 17, (2, 3)), ActivationLayer("relu"), xpnn.AvgPool2D(2, 1), xpnn.Flatten()]
    return [*layers, FCLayer(17 * 4 * 4, 5)], normal(21, 3, 15, 16)


def resnet_like():
    main = [Conv2D(5, 9, 3, 2, 1), BatchNorm(9), ActivationLayer("relu"), Conv2D(9, 9, 3, 1, 1)]
    layers = [Conv2D(1, 5, 3, 1, 1), Residual(main, Conv2D(5, 9, 1, 2)), ActivationLayer("relu")]
    return [*layers, xpnn.GlobalAvgPool(), FCLayer(9, 3)], normal(33, 1, 13, 12)


def transformer_like():
    layers = [xpnn.Embedding(11, 12), xpnn.PositionEmbedding(80, 12)]
    layers.append(Residual([LayerNorm(12), xpnn.MultiHeadAttention(12, 2, causal=True)]))
    layers.append(
        Residual([LayerNorm(12), FCLayer(12, 40), ActivationLayer("gelu"), FCLayer(40, 12)])
    )
    return [*layers, FCLayer(12, 11)], np.random.default_rng(0).integers(11, size=(17, 70))


def stacked_lstms():
    layers = [xpnn.Embedding(11, 6), xpnn.LSTM(6, 20), xpnn.LSTM(20, 9, last_only=True)]
    return [*layers, FCLayer(9, 2)], np.random.default_rng(0).integers(11, size=(37, 30))


@both_dtypes
@pytest.mark.parametrize("parts", [1, 2, 5])
@pytest.mark.parametrize("make", [lenet_like, resnet_like, transformer_like, stacked_lstms])
def test_whole_networks(torch, make, parts, dtype):
    """Here layers fuse with their neighbours, and weights' gradients are deep enough to split."""
    check_compiled(torch, *make(), dtype, parts)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_tied_maximum_gives_its_gradient_to_one_pixel(torch, stride):
    x = normal(3, 19, 7, 6).round()
    check_alone(torch, xpnn.MaxPool2D(3, stride), x)
    check_compiled(torch, [xpnn.MaxPool2D(3, stride)], x, "float32", parts=1)


@both_dtypes
@pytest.mark.parametrize("padding", [0, 1, 3])
def test_a_blank_background_is_exactly_the_bias(torch, dtype, padding):
    """With a bias of zero, a ReLU's gradient there would follow the sign of any rounding."""
    x = normal(6, 24, 21, 22) * (np.random.default_rng(0).random((6, 1, 21, 22)) < 0.05)
    net = xpnn.Network([layer := Conv2D(24, 9, 3, padding=padding)], dtype=dtype, seed=0)
    layer.bias[0] = 1
    arrays = (torch.tensor(array, dtype=torch.float64) for array in (x, layer.weights, layer.bias))
    expected = torch.nn.functional.conv2d(*arrays, padding=padding).numpy()
    assert_array_equal(net.predict(x) == 0, expected == 0)
    assert_close(net.predict(x), expected, dtype)
