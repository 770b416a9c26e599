"""Dilation, groups, padded pools, upsampling, crops and flips, against the CPU's reference."""

import numpy as np

import xpnn
from tests.cuda.networks import IMAGES, Case, assert_trains_as_on_the_cpu
from tests.cuda.test_compilation import assert_sound
from tests.support import both_paths
from xpnn_kernels.cuda.kernel import Call, Job, Pointer, launch_of


def layers():
    return [
        xpnn.Conv2D(2, 2, 1),
        xpnn.Conv2D(2, 2, 2, stride=(1, 2), padding="same", dilation=(2, 1), groups=2),
        xpnn.RandomFlip(vertical=True),
        xpnn.RandomCrop(2, padding=(0, 1)),
        xpnn.Conv2D(2, 4, (1, 2), padding=(0, 1), dilation=2, groups=2),
        xpnn.AvgPool2D(2, 1, "same"),
        xpnn.MaxPool2D(2, padding=(1, 0)),
        xpnn.Upsample2D((2, 1), "bilinear"),
    ]


CASE = Case(layers, IMAGES, (4, 4, 1))


@both_paths
def test_a_step_and_its_draws_are_the_cpus(gpu, compiled):
    assert_trains_as_on_the_cpu(CASE, epochs=1, compiled=compiled)


def test_the_routines_assemble(optional):
    for name in ("cupy", "numba_cuda", "greenlet"):
        optional(name)
    real, slide = np.dtype(np.float32), (1,) * 6
    matrices = [(Pointer(real, number), 1, 1) for number in range(4)]
    calls = [
        Call("depthwise.convolve", 1, 0, (slide, slide, 1, *matrices)),
        Call("depthwise.transposed", 1, 0, (slide, slide, 1, *matrices)),
        Call("depthwise.gradient", 1, 0, (slide, slide, 1, *matrices[:3])),
        Call("reframe.reframe", 1, 0, ((1, 1, 1), (1, 1, 1), 1, *matrices)),
    ]
    assert_sound(launch_of([Job((1, 1), (1, 1), calls)], real, 512).kernel, "float32")
