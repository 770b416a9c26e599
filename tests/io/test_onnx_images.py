"""Convolutions and the layers of images in ONNX Runtime, with their sizes left free."""

import pytest

import xpnn
from tests.io.test_onnx import Exported, scrambled
from tests.layers.test_images import Traced
from tests.support import normal
from xpnn import AvgPool2D, Conv1D, Conv2D, MaxPool2D, RandomCrop, Upsample2D

LAYERS = [
    Conv2D(4, 6, (2, 3), 1, "same", (3, 2), groups=2),
    Conv2D(4, 4, (4, 1), (2, 3), "same", 2, groups=4),
    Conv2D(4, 2, 2, 2, (1, 2), 3),
    *(
        Conv1D(4, 6, 4, stride, padding, 2, 2)
        for stride in (1, 3)
        for padding in ("same", "causal")
    ),
    *(kind(3, 2, (1, 0)) for kind in (MaxPool2D, AvgPool2D)),
    *(kind((2, 3), stride, "same") for kind in (MaxPool2D, AvgPool2D) for stride in (1, 2)),
    *(Upsample2D(size, mode) for size in (2, (3, 7)) for mode in ("nearest", "bilinear")),
    RandomCrop((4, 9), (0, 2)),
    xpnn.RandomFlip(),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_each_layer_at_several_sizes(layer, optional, tmp_path):
    sizes = [(4, 7, 8), (4, 6, 13), (4, 8, 6)]
    shapes = [(length, 4) for length in (1, 8, 9)] if isinstance(layer, Conv1D) else sizes
    exported = Exported(optional, scrambled(layer), tmp_path / "net.onnx")
    exported.check(*(normal(2, *shape) for shape in shapes))


def test_inside_traced_code(optional, tmp_path):
    layers = [xpnn.RandomFlip(), RandomCrop(6), Conv2D(4, 4, 2, 2, "same", groups=4), Upsample2D(2)]
    exported = Exported(optional, scrambled(Traced(layers)), tmp_path / "net.onnx", (4, 7, 8))
    exported.check(normal(1, 4, 7, 8), normal(3, 4, 7, 8))


def test_layers_made_inside_forward(optional, tmp_path):
    class Inline(xpnn.BaseLayer):
        def forward(self, x):
            return Upsample2D(2)(MaxPool2D(2)(xpnn.RandomFlip()(x)))

    exported = Exported(optional, scrambled(Inline()), tmp_path / "net.onnx", (2, 4, 6))
    exported.check(normal(3, 2, 4, 6))


def test_a_flip_that_stays_on_in_prediction_is_refused(optional, tmp_path):
    flip = xpnn.RandomFlip()
    flip.training = True

    class Flipping(xpnn.BaseLayer):
        def forward(self, x):
            return flip(x)

    with pytest.raises(TypeError, match="draws at random"):
        Exported(optional, scrambled(Flipping()), tmp_path / "net.onnx", (2, 4, 6))
