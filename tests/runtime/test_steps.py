"""`step` on a batch that is too large to copy, and tables that are filled ahead of the steps."""

import numpy as np
import pytest

import xpnn
from tests.support import assert_same_weights, fit, in_parts, mlp, regression
from xpnn.runtime import calls, update

X, Y = (array.astype(np.float32) for array in regression(900, 400, 2))
BATCHES = list(zip(np.split(X, 9), np.split(Y, 9), strict=True))


@pytest.mark.parametrize("parts", [1, 2])
def test_large_batches_take_the_steps_of_fit_by_a_shortcut(parts, monkeypatch):
    net, expected = mlp(400, 50, 2), mlp(400, 50, 2)
    with in_parts(parts):
        loss = fit(expected, X, Y, 1, 100, shuffle=False).loss
        losses = [net.step(*batch) for batch in BATCHES[:3]]
        monkeypatch.delattr(calls.Calls, "step")
        losses += [net.step(np.asfortranarray(x), y) for x, y in BATCHES[3:]]
    assert_same_weights(net, expected)
    assert [np.mean(losses)] == pytest.approx(loss)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("front", [None, "tanh", "statistics"])
def test_a_large_bad_batch_changes_nothing(front, bad):
    nets = mlp(400, 50, 2), mlp(400, 50, 2)
    for net in nets:
        if front:
            net.layers.insert(
                0, xpnn.ActivationLayer(front) if front == "tanh" else xpnn.BatchNorm(400)
            )
        for batch in BATCHES[:5]:
            net.step(*batch)
    x = X[:100].copy()
    x[77, 333] = bad
    with pytest.raises(ValueError, match="row 77"):
        nets[0].step(x, Y[:100])
    assert nets[0].step(*BATCHES[5]) == nets[1].step(*BATCHES[5])
    assert_same_weights(*nets)
    np.testing.assert_array_equal(*(net.predict(X) for net in nets))


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: setattr(optimizer, "lr", xpnn.CosineDecay(0.1, 20)),
        lambda optimizer: setattr(optimizer, "eps", 0.1),
        lambda optimizer: optimizer.betas.reverse(),
    ],
)
def test_an_edit_to_the_optimizer_reaches_steps_that_were_planned(edit, monkeypatch):
    def trained():
        net, change = mlp(dropout=0.2), lambda net, history: edit(net.optimizer)
        optimizer = xpnn.Adam(betas=[0.5, 0.9])
        fit(net, *regression(), 4, optimizer=optimizer, callbacks=[change])
        return net

    net = trained()
    monkeypatch.setattr(update.Update, "filled_row", lambda *_: None)
    assert_same_weights(net, trained())


@pytest.mark.filterwarnings("error")
def test_a_rising_schedule_is_not_blamed_for_steps_that_are_never_taken():
    net, expected, (x, y) = mlp(), mlp(), (part[:8].astype(np.float32) for part in regression())
    optimizer = xpnn.SGD(xpnn.StepDecay(1e-6, every=1, factor=2))
    fit(expected, x, y, 8, optimizer=optimizer, shuffle=False)
    for _ in range(8):
        net.step(x, y, optimizer)
    assert_same_weights(net, expected)
