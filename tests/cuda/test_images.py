"""Dilation, groups, padded pools, upsampling, crops and flips, against the CPU's reference."""

import numpy as np
import pytest

import xpnn
from tests.cuda.networks import IMAGES, Case, assert_trains_as_on_the_cpu
from tests.cuda.test_compilation import assert_sound
from tests.support import both_paths, normal
from xpnn.backend.cuda import stages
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


@pytest.mark.parametrize("limits", [{}, {"most_own_work": 0}], ids=["own products", "cuBLAS"])
def test_groups_that_each_have_their_own_product(gpu, monkeypatch, limits):
    usual = stages.tuning_for
    monkeypatch.setattr(stages, "tuning_for", lambda *given: usual(*given)._replace(**limits))
    monkeypatch.setattr("xpnn.backend.convolution._BUNDLE_WITHOUT_VECTORS", 1)

    def sequence_layers():
        return [xpnn.Conv1D(4, 6, 1, groups=2), xpnn.Conv1D(6, 4, 2, 1, "causal", 2, 2)]

    assert_trains_as_on_the_cpu(Case(sequence_layers, normal(2, 3, 4), (3, 4)), epochs=1)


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
