"""Both sides of each case learn the same from the same batches."""

import importlib
from dataclasses import replace
from unittest import mock

import pytest

from xpnn.bench.interfaces import dqn_cases, rewritten_cases
from xpnn.bench.interfaces.table import CASES
from xpnn.bench.interfaces.traced_cases import model_loss
from xpnn.bench.interfaces.traced_models import MODELS
from xpnn.bench.worker import WARM_UP_EPOCHS


def shortened(workload):
    size = min(workload.batch_size, 32 if workload.name in MODELS else 2)
    return replace(workload, batch_size=size, steps_per_epoch=2, epochs_per_round=1, shuffle=False)


@pytest.fixture
def among_peers(optional, elsewhere):
    for package in ("jax", "optax", "torch"):
        optional(package)
    elsewhere(use_float32)
    return elsewhere


def use_float32():
    importlib.import_module("jax").config.update("jax_enable_x64", False)


def peers_losses(problem):
    """JAX's in its first kind of loop, and PyTorch's without the minutes of compiling."""
    losses = []
    for peer, prefix in (("jax", "gather in the scan"), ("torch", "one thread")):
        module = importlib.import_module(f"xpnn.bench.interfaces.traced_{peer}")
        with mock.patch("torch.compile", lambda function, **options: function):
            variants = module.variants(problem, "cpu")
        trainers = [one for name, one in variants.items() if name.startswith(prefix)]
        assert trainers
        for trainer in trainers:
            trainer.train(WARM_UP_EPOCHS + 1)
            losses.append(model_loss(problem, trainer.parameters()))
    return losses


@pytest.mark.parametrize("name", MODELS)
def test_a_traced_model_learns_as_in_the_peers(name, among_peers, data_folder):
    problem = (model := shortened(MODELS[name])).problem(data_folder)
    job = CASES[f"traced-{name}"].prepare(False, data_folder, model=model)
    job.call()
    assert job.score() < 0.97 * model_loss(problem, problem.initial_parameters)
    tolerance = 1e-2 if name == "vae" else 1e-4  # each library has noise of its own
    for loss in among_peers(peers_losses, problem):
        assert job.score() == pytest.approx(loss, tolerance)


def learnt_value(agent):
    loop = dqn_cases.Loop(agent())
    loop.run(dqn_cases.COPY_EVERY + 30)
    return loop.upright_value()


def test_dqn_learns_as_in_jax(among_peers):
    ours = learnt_value(dqn_cases.in_xpnn)
    assert ours > 1.5  # more than one step's worth, which takes a copy to the target
    assert ours == pytest.approx(among_peers(learnt_value, dqn_cases.in_jax), 1e-3)


@pytest.mark.parametrize("case", rewritten_cases.CASES, ids=lambda case: case.name)
def test_a_rewritten_run_is_the_same_run(case):
    workload = shortened(case.prepare.keywords["workload"])
    jobs = [case.prepare(is_peer, None, workload=workload) for is_peer in (False, True)]
    before = jobs[0].score()
    for job in jobs:
        job.call()
    assert jobs[0].score() == pytest.approx(jobs[1].score(), 1e-5)
    assert jobs[0].score() < 0.995 * before
