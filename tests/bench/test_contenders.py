"""Every variant of every contender must do the same arithmetic, or the race means nothing."""

import importlib
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from xpnn.bench import layers, networks
from xpnn.bench.contenders import all_contenders, scikit_learn
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem, training_loss
from xpnn.bench.workloads import ACTIVATIONS, Workload

TINY = Workload("tiny", (4, 5, 3), batch_size=6, steps_per_epoch=2, dtype="float64", shuffle=False)
CASES = {
    "relu-cross_entropy-adam": TINY,
    "tanh-mse-sgd": replace(
        TINY, batch_size=1, activation="tanh", activate_output=True, loss="mse", optimizer="sgd"
    ),
    "sigmoid-mse-adam": replace(TINY, widths=(3, 4, 2, 1), activation="sigmoid", loss="mse"),
    "two classes-sgd": replace(TINY, widths=(3, 2), optimizer="sgd"),
}
CONTENDERS = {
    one.name: one for one in all_contenders() if one.device == "cpu" and not one.environment
}

# Tracing takes seconds, so torch.compile gets one case for each optimizer.
PAIRS = [
    (name, case)
    for name in CONTENDERS
    for case in list(CASES)[: 2 if name == "torch-compile" else None]
    if (name, case) != ("scikit-learn", "two classes-sgd")
]


@pytest.fixture(scope="module")
def train(optional, elsewhere):
    def run(name, problem):
        for package in CONTENDERS[name].requires:
            optional(package)
        return elsewhere(train_every_variant, name, problem)

    return run


def train_every_variant(name, problem):
    variants = importlib.import_module(CONTENDERS[name].module).variants
    if name == "torch-compile":
        variants = with_one_built_in_full(variants)
    variants = variants(problem, "cpu")
    for trainer in variants.values():
        trainer.compile()
        trainer.train(1)
        trainer.train(2)
    return {variant: flatten(trainer.parameters()) for variant, trainer in variants.items()}


@cache
def with_one_built_in_full(variants):
    """Every step is traced as one graph, but only the first is also turned into C++."""
    import torch._inductor.config

    torch._inductor.config.cpp_cache_precompile_headers = False  # which pays only for many
    first = iter([torch.compile])
    traced = partial(torch.compile, backend="aot_eager")
    return mock.patch("torch.compile", lambda *a, **k: next(first, traced)(*a, **k))(variants)


def flatten(parameters):
    return np.concatenate([array.ravel() for pair in parameters for array in pair])


@cache
def train_by_finite_differences(workload, epochs):
    """Shares no backward pass or optimizer with any contender."""
    problem = make_problem(workload)
    shapes = [array.shape for pair in problem.initial_parameters for array in pair]

    def loss(batch, flat):
        pieces = np.split(flat, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        arrays = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        return training_loss(batch, list(zip(arrays[::2], arrays[1::2], strict=True)))

    flat = flatten(problem.initial_parameters)
    mean = mean_square = 0
    batches = list(np.arange(workload.rows).reshape(-1, workload.batch_size)) * epochs
    for step, rows in enumerate(batches, start=1):
        batch = replace(problem, x=problem.x[rows], y=problem.y[rows])
        nudges = 1e-5 * np.eye(flat.size)
        change = np.array([loss(batch, flat + h) - loss(batch, flat - h) for h in nudges]) / 2e-5
        if workload.optimizer == "adam":
            mean = 0.9 * mean + 0.1 * change
            mean_square = 0.999 * mean_square + 0.001 * change**2
            change = mean / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.999**step)) + 1e-8)
        flat = flat - workload.learning_rate * change
    return flat


@pytest.mark.parametrize(("name", "case"), PAIRS)
def test_weights_match_an_independent_computation(train, name, case):
    problem = make_problem(nearest := CASES[case])
    tolerance = 1e-8
    if name == "scikit-learn":
        nearest = replace(nearest, activate_output=False)
        if problem.workload.optimizer == "adam":
            tolerance = 1e-5  # It adds epsilon before the bias correction.
    expected = train_by_finite_differences(nearest, epochs=3)
    for variant, weights in train(name, problem).items():
        assert_allclose(weights, expected, atol=tolerance, err_msg=variant)


@pytest.mark.parametrize("name", [name for name in CONTENDERS if name != "torch-compile"])
def test_float32_stays_float32_and_rows_are_shuffled(train, name):
    workload = replace(TINY, dtype="float32", optimizer="sgd", steps_per_epoch=20)
    in_order = train(name, make_problem(workload))
    for variant, weights in train(name, make_problem(replace(workload, shuffle=True))).items():
        assert weights.dtype == np.float32
        assert 1e-5 < np.abs(weights - in_order[variant]).max() < 1e-2


def deep(network, optimizer):
    return replace(TINY, widths=(), network=network, optimizer=optimizer)


EVERY_ACTIVATION = networks.Architecture(
    "every activation",
    (4,),
    tuple(layers.Residual((layers.Dense(4, 4), layers.Activation(name))) for name in ACTIVATIONS),
)
DEEP_CASES = {
    "convnet": deep(networks.convnet((1, 11, 12), (3, 2), 2, 5), "adam"),
    "resnet": deep(networks.resnet((2, 5, 6), (2, 3), activation="elu"), "adamw"),
    "transformer": deep(networks.transformer(5, 6, heads=2, blocks=1), "momentum"),
    "lstm": deep(networks.lstm(5, 3, 4), "adam"),
    "activations": deep(EVERY_ACTIVATION, "rmsprop"),
}


@pytest.mark.parametrize("case", DEEP_CASES)
def test_peers_train_deep_networks_to_xpnns_weights(train, case):
    problem = make_problem(DEEP_CASES[case])
    (expected,) = train("xpnn", problem).values()
    assert np.abs(expected - flatten(problem.initial_parameters)).max() > 1e-4
    for variant, weights in (train("torch", problem) | train("jax", problem)).items():
        assert_allclose(weights, expected, atol=1e-9, rtol=0, err_msg=variant)


def test_pytorch_has_the_right_gradient_for_a_strided_shortcut_of_few_channels(train):
    """With channels last, oneDNN's kernel for it gives a wrong one here, and hangs with five."""
    stack = layers.Conv(7, 9, 1, stride=2), layers.GlobalAvgPool()
    shortcut = deep(networks.Architecture("shortcut", (7, 26, 26), stack), "sgd")
    problem = make_problem(replace(shortcut, batch_size=7, dtype="float32"))
    expected = train_by_finite_differences(replace(problem.workload, dtype="float64"), epochs=3)
    for variant, weights in train("torch", problem).items():
        assert_allclose(weights, expected, atol=1e-6, err_msg=variant)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_bfloat16_rounds_the_products_and_keeps_float32_weights(train, name):
    workload = replace(TINY, widths=(64, 64, 3), batch_size=64, dtype="float32", optimizer="sgd")
    full, *_ = train(name, make_problem(workload)).values()
    rounded = train(name, make_problem(replace(workload, precision="bfloat16")))
    # The first variant casts. PyTorch's later ones only allow what a processor may not have.
    assert np.abs(next(iter(rounded.values())) - full).max() > 1e-6
    for weights in rounded.values():
        assert weights.dtype == np.float32
        assert_allclose(weights, full, atol=1e-3)


@pytest.mark.parametrize("case", DEEP_CASES)
def test_the_judges_loss_is_that_of_a_training_step(case):
    problem = make_problem(replace(DEEP_CASES[case], steps_per_epoch=1))
    network = XpnnTrainer(problem, "cpu", compiled=False).network
    (loss,) = network.fit(problem.x, problem.y, 1, len(problem.x), verbose=False).loss
    assert training_loss(problem, problem.initial_parameters) == pytest.approx(loss, rel=1e-12)


def test_scikit_learn_says_that_its_output_is_linear():
    trainer = scikit_learn.ScikitLearnTrainer(make_problem(CASES["tanh-mse-sgd"]))
    assert not trainer.problem.workload.activate_output
    assert "linear output" in trainer.notes[0]


def test_scikit_learn_starts_two_classes_from_the_same_loss():
    problem = make_problem(CASES["two classes-sgd"])
    initial_loss = training_loss(problem, problem.initial_parameters)
    trainer = scikit_learn.ScikitLearnTrainer(problem)
    assert training_loss(problem, trainer.parameters()) == pytest.approx(initial_loss)
    trainer.train(3)
    assert training_loss(problem, trainer.parameters()) < initial_loss
