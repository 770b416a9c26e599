"""Traced code on the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.cuda.networks import host_weights
from tests.support import fit, mlp, normal
from tests.tracing.models import VAE, Towers, elbo
from tests.tracing.programs import Program, assert_agrees


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_programs(gpu, seed, torch):
    assert_agrees(Program(seed, torch, length=4), device="cuda")


@pytest.mark.parametrize(
    ("layer", "loss", "x", "y"),
    [
        (VAE, elbo, normal(4, 4) > 0, normal(4, 4) > 0),
        (Towers, "mse", {"user": np.arange(4), "item": np.array([6, 0, 6, 1])}, np.ones(4)),
    ],
)
def test_training_is_the_cpus_noise_and_all(gpu, layer, loss, x, y):
    nets = [xpnn.Network([layer()], loss, seed=0, device=device) for device in ("cpu", "cuda")]
    expected, losses = (fit(net, x, y, optimizer=xpnn.SGD(0.1)).loss for net in nets)
    assert_allclose(losses, expected, rtol=1e-4)
    assert_allclose(*map(host_weights, nets), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_another_network_is_read_as_it_stands_on_any_device(gpu, device):
    teacher, x = mlp(4, 2, device="cpu"), normal(2, 4)

    class Student(xpnn.BaseLayer):
        def forward(self, x):
            return teacher(x)

    student = xpnn.Network([Student()], device=device)
    for place in ("cpu", "cuda", "cpu"):
        teacher.to(place)
        for _ in range(3):
            teacher.step(x, x[:, :2], xpnn.SGD(0.1))
            assert_allclose(student.predict(x), teacher.predict(x), atol=1e-5)
