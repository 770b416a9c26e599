import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.support import arrays_of, assert_same_weights, fit, mlp, normal, regression, weights_of
from xpnn import BaseLayer, FCLayer, Muon, Network

WIDTHS = 4, 9, 8, 2  # wide, nearly square and tall


def trained_by_pytorch(torch, net, x, y, options, clip_norm=None, l2=0):
    """With a rate that halves after three steps, and a last layer at three times the rate."""
    tensors = [torch.tensor(a, requires_grad=True) for a in arrays_of(net)]
    weights, biases = [t.detach().T.clone().requires_grad_() for t in tensors[::2]], tensors[1::2]

    def groups(parameters, lr):
        return [{"params": parameters[:-1], "lr": lr}, {"params": parameters[-1:], "lr": 3 * lr}]

    optimizers = [
        torch.optim.Muon(groups(weights, 0.02), **options),
        torch.optim.AdamW(groups(biases, 0.01), betas=(0.8, 0.9), weight_decay=0.3),
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(each, 3, 0.5) for each in optimizers]
    for out, targets in zip(torch.tensor(x).split(10), torch.tensor(y).split(10), strict=True):
        for index, (w, b) in enumerate(zip(weights, biases, strict=True)):
            out = (out.tanh() if index else out) @ w.T + b
        torch.nn.functional.mse_loss(out, targets).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(weights + biases, clip_norm)
        for w in weights:
            w.grad += l2 * w.detach()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    pairs = zip(weights, biases, strict=True)
    return torch.cat([t.detach().ravel() for w, b in pairs for t in (w.T, b)]).numpy()


def moves(torch, dtype, options, compiled=True, **extras):
    x, y = (array.astype(dtype) for array in regression())
    net = mlp(*WIDTHS, dtype=dtype, compiled=compiled)
    net.layers[-1].lr_scale = 3
    before, expected = weights_of(net), trained_by_pytorch(torch, net, x, y, options, **extras)
    adamw = {"adamw_lr_scale": 0.5, "adamw_betas": (0.8, 0.9), "adamw_weight_decay": 0.3}
    optimizer = Muon(xpnn.StepDecay(0.02, 3, 0.5), **options, **extras, **adamw)
    fit(net, x, y, 1, 10, optimizer=optimizer, shuffle=False)
    return weights_of(net) - before, expected - before


@pytest.mark.parametrize(
    ("options", "extras"),
    [
        ({}, {}),
        ({"nesterov": False, "momentum": 0.5, "weight_decay": 2}, {"clip_norm": 0.5, "l2": 0.1}),
        ({"ns_steps": 7, "adjust_lr_fn": "match_rms_adamw"}, {}),
        ({"ns_coefficients": (2, -1.5, 0.5), "eps": 0.5, "adjust_lr_fn": "spectral_unclamped"}, {}),
    ],
    ids=str,
)
def test_it_is_pytorchs_formula(torch, monkeypatch, options, extras):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # leave out its rounding
    assert_allclose(*moves(torch, "float64", options, False, **extras), rtol=0, atol=1e-11)


def test_the_compiled_step_is_within_pytorchs_own_rounding(torch, monkeypatch):
    ours, rounded = moves(torch, "float32", {})
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    _, exact = moves(torch, "float32", {})
    assert np.linalg.norm(ours - exact) < 0.01 * np.linalg.norm(rounded - exact)
    assert_allclose(ours, exact, rtol=0, atol=1e-5)


class Mixed(BaseLayer):
    def __init__(self):
        self.table, self.hidden = xpnn.Embedding(5, 4), [FCLayer(4, 4)]
        self.add_parameter("stack", normal(2, 4, 4))

    def forward(self, x):
        return (self.hidden[0](self.table(x)).sum(1) @ self.stack).sum(0) ** 2


def first_step(layers, x, y, **options):
    net = Network(layers, "mse", seed=0, dtype="float64", compiled=False)
    parameters = xpnn.layers.names.parameter_names(net.layers)
    before = {parameter: parameter.value.copy() for parameter in parameters}
    net.step(x, y, Muon(1.0, adamw_eps=1e-30, **options))
    return {name.path: before[p] - p.value for p, name in parameters.items()}


def is_orthogonal(step):
    return np.allclose(np.linalg.svd(step, compute_uv=False), 1, atol=1e-6)


CONVERGING = {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 40, "decayed": []}


@pytest.mark.parametrize(
    ("matrices", "expected"),
    [(None, ["0.hidden.0.weights"]), (["*.stack", "0.table.*"], ["0.stack", "0.table.weights"])],
)
def test_patterns_choose_the_matrices_and_adamw_moves_the_rest(matrices, expected):
    tokens = np.random.default_rng(0).integers(5, size=(20, 2))
    steps = first_step([Mixed()], tokens, normal(20, 4), matrices=matrices, **CONVERGING)
    for path, step in steps.items():
        assert is_orthogonal(step) if path in expected else np.allclose(abs(step), 1), path


def test_filters_are_one_matrix_with_a_row_an_output():
    layers = [xpnn.Conv2D(2, 3, 2), xpnn.Flatten()]
    steps = first_step(layers, normal(9, 2, 3, 3), normal(9, 12, seed=1), **CONVERGING)
    assert is_orthogonal(steps["0.weights"].reshape(3, 8))


def test_only_the_decayed_shrink():
    layers = [FCLayer(2, 2), FCLayer(2, 2)]
    for layer in layers:
        layer.weights, layer.bias = np.eye(2), [1, -1]
    x, decayed = np.ones((1, 2)), ["0.*", "1.bias"]
    steps = first_step(layers, x, x + np.array([2, -2]), decayed=decayed)  # it has no gradient
    assert_allclose([step.flat[0] for step in steps.values()], [0.1, 0.01, 0, 0.01])


def test_training_goes_on_from_a_file(tmp_path):
    whole, half, (x, y) = mlp(*WIDTHS), mlp(*WIDTHS), regression()
    optimizer = Muon(xpnn.CosineDecay(0.02, 20), matrices=["[02].weights"], decayed="*s")
    fit(whole, x, y, 4, 10, optimizer=optimizer)
    fit(half, x, y, 2, 10, optimizer=optimizer)
    half.save(tmp_path / "half")
    loaded = xpnn.load(tmp_path / "half")
    fit(loaded, x, y, 2, 10)
    assert loaded.optimizer == optimizer
    assert_same_weights(loaded, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": ["*.wieghts"]}, "matches none of: 0.weights, 0.bias"),
        ({"matrices": ["0.*"]}, "include 0.bias, whose shape is"),
        ({"adjust_lr_fn": "other"}, "unknown adjust_lr_fn"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"adamw_betas": (0.9, 1)}, "each of adamw_betas"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(mlp(), *regression(), optimizer=Muon(**options))
