import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.support import (
    Spy,
    arrays_of,
    assert_close,
    assert_same_weights,
    both_dtypes,
    fit,
    mlp,
    regression,
    weights_of,
)
from xpnn import SGD, Adam, CosineDecay, Network, OneCycle, StepDecay

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-2}),
    ("Adam", {}),
    ("Adam", {"betas": (0.7, 0.9), "eps": 1e-2}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.5}),
]
SCHEDULES = {
    "step": (StepDecay(0.02, 6, 0.5), "StepLR", {"step_size": 6, "gamma": 0.5}),
    "cosine": (
        CosineDecay(0.02, 20, final_lr=0.001),
        "CosineAnnealingLR",
        {"T_max": 20, "eta_min": 0.001},
    ),
    "one_cycle": (
        OneCycle(0.02, 20),
        "OneCycleLR",
        {"max_lr": 0.02, "total_steps": 20, "cycle_momentum": False},
    ),
    "function": (lambda step: 0.02 * 0.9**step, "ExponentialLR", {"gamma": 0.9}),
}


def check_twenty_steps(
    torch, dtype, name, options, clip_norm=None, schedule=None, batch_size=8, l2=0
):
    rows = max(5, 5 * batch_size - 3)  # five steps an epoch, of which the last is short
    x, y = (array.astype(dtype) for array in regression(rows))
    net = mlp(dtype=dtype)
    w1, b1, w2, b2 = tensors = [torch.tensor(a, requires_grad=True) for a in arrays_of(net)]
    groups = [{"params": [w1, w2], "weight_decay": l2}, {"params": [b1, b2]}] if l2 else tensors
    theirs = getattr(torch.optim, name)(groups, lr=0.02, **options)
    lr, scheduler = 0.02, None
    if schedule:
        lr, kind, settings = SCHEDULES[schedule]
        scheduler = getattr(torch.optim.lr_scheduler, kind)(theirs, **settings)

    losses = np.zeros(4)
    for epoch in range(4):
        batches = (torch.tensor(array).split(batch_size) for array in (x, y))
        for inputs, targets in zip(*batches, strict=True):
            theirs.zero_grad()
            loss = torch.nn.functional.mse_loss((inputs @ w1 + b1).tanh() @ w2 + b2, targets)
            loss.backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(tensors, clip_norm)
            theirs.step()
            if scheduler:
                scheduler.step()
            losses[epoch] += loss.item() * len(inputs) / rows

    ours = getattr(xpnn, name)(lr, clip_norm=clip_norm, l2=l2, **options)
    history = fit(net, x, y, 4, batch_size, optimizer=ours, shuffle=False)
    assert_close(history.loss, losses, dtype)
    assert_close(weights_of(net), torch.cat([t.detach().ravel() for t in tensors]).numpy(), dtype)


@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_twenty_steps_match_pytorch(torch, dtype, name, options, clip_norm, batch_size):
    check_twenty_steps(torch, dtype, name, options, clip_norm, batch_size=batch_size)


@both_dtypes
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS[::2], ids=str)
def test_twenty_scheduled_steps_match_pytorch(torch, dtype, name, options, schedule):
    check_twenty_steps(torch, dtype, name, options, schedule=schedule)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS[:6], ids=str)
def test_l2_is_pytorchs_weight_decay_on_all_but_biases(torch, name, options, batch_size):
    check_twenty_steps(torch, "float64", name, options, 1.0, batch_size=batch_size, l2=0.1)


def test_cosine_decay_warms_up_then_falls_and_stays():
    spy = Spy()
    schedule = CosineDecay(1.0, steps=7, warmup=4, final_lr=0.2)
    Network([spy], "mse").train(np.ones(5), np.ones(5), 2, schedule, verbose=False)
    assert_allclose(spy.rates, [0.25, 0.5, 0.75, 1, 1, 0.8, 0.4, 0.2, 0.2, 0.2])


def test_a_schedule_counts_on_through_a_long_epoch_and_a_new_one_starts_over():
    spy, x = Spy(), np.ones(2500)
    net = Network([spy], "mse")
    net.train(x, x, 1, lambda step: step, verbose=False)
    net.train(x[:3], x[:3], 1, lambda step: 2 * step, verbose=False)
    assert spy.rates == [*range(2500), 0, 2, 4]


@pytest.mark.parametrize(("clip_norm", "length"), [(0.01, 0.01), (1e6, None)])
def test_clipping_limits_the_length_of_the_whole_step(clip_norm, length):
    steps = []
    for limit in (clip_norm, None):
        net = mlp(dtype="float64")
        before = weights_of(net)
        fit(net, *regression(), 1, 50, optimizer=SGD(1, clip_norm=limit))
        steps.append(weights_of(net) - before)
    scale = length / np.linalg.norm(steps[1]) if length else 1
    assert_allclose(steps[0], scale * steps[1], rtol=1e-5)


@pytest.mark.parametrize("given", [None, "adam"])
def test_the_default_is_adam(given):
    net, expected = mlp(), mlp()
    fit(net, *regression(), optimizer=given)
    fit(expected, *regression(), optimizer=Adam(1e-3))
    assert_same_weights(net, expected)


def test_one_optimizer_keeps_no_state_between_networks():
    optimizer, first, second = Adam(0.01), mlp(), mlp()
    for net in (first, second):
        fit(net, *regression(), optimizer=optimizer)
    assert_same_weights(first, second)


def test_another_kind_of_optimizer_starts_with_empty_state():
    net, fresh = mlp(), mlp()
    fit(net, *regression(), optimizer=SGD(0.01, momentum=0.9))
    for mine, theirs in zip(arrays_of(fresh), arrays_of(net), strict=True):
        mine[...] = theirs
    for each in (net, fresh):
        fit(each, *regression(), optimizer=Adam(0.01), shuffle=False)
    assert_same_weights(net, fresh)
