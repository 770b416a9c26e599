import pytest
from numpy.testing import assert_array_equal

from tests.support import (
    TextbookDense,
    assert_same_weights,
    fit,
    mlp,
    normal,
    regression,
    weights_of,
)
from xpnn import SGD, Callback, EarlyStopping, Network

X, Y = regression()


def test_hooks_run_in_order_and_true_stops_training():
    calls = []

    class Diary(Callback):
        def on_train_begin(self, net, history):
            calls.append(("begin", len(history.loss)))

        def on_epoch_end(self, net, history):
            calls.append(("epoch", len(history.loss)))

        def on_train_end(self, net, history):
            calls.append(("end", len(history.loss)))

    fit(mlp(), X, Y, 10, callbacks=[lambda net, history: len(history.loss) == 2, Diary()])
    assert calls == [("begin", 0), ("epoch", 1), ("epoch", 2), ("end", 2)]


def test_a_callback_can_change_the_rate_and_the_weights():
    def meddle(net, history=None):
        net.optimizer.lr /= 2
        net.layers[0].weights = net.layers[0].weights * 0.9

    called, by_hand = mlp(), mlp()
    fit(called, X, Y, 3, optimizer=SGD(0.1), callbacks=[meddle])
    for lr in (0.1, 0.05, 0.025):
        fit(by_hand, X, Y, 1, optimizer=SGD(lr))
        meddle(by_hand)
    assert_same_weights(called, by_hand)


def test_a_callback_cannot_start_another_fit_but_the_network_recovers():
    net = mlp()
    with pytest.raises(RuntimeError, match="already being trained"):
        fit(net, X, Y, callbacks=[lambda net, history: fit(net, X, Y)])
    assert len(fit(net, X, Y).loss) == 2


@pytest.mark.parametrize(
    ("curve", "options", "epochs", "best"),
    [
        ([5, 3, 4, 4, 1], {"patience": 2, "mode": "min"}, 4, 2),
        ([5, 6, 3, 4, 2, 2, 2, 0], {"patience": 2, "mode": "min"}, 7, 5),
        ([5, 3, 4, 4, 4], {"patience": 9, "mode": "min"}, 5, 2),
        ([5, 4, 6, 1], {"patience": 0, "mode": "min"}, 3, 2),
        ([5, 4.9, 4.8, 0], {"patience": 2, "mode": "min", "min_delta": 0.5}, 3, 3),
        ([1, 3, 2, 2, 9], {"patience": 2}, 4, 2),
    ],
)
def test_early_stopping_stops_on_time_and_restores_the_best(curve, options, epochs, best):
    stopper = EarlyStopping(monitor="scripted", **options)
    for _ in range(2):  # it can be used again
        net, kept = mlp(), []

        def scripted(y, predictions, kept=kept):
            return curve[len(kept)]

        callbacks = [stopper, lambda net, history, kept=kept: kept.append(weights_of(net))]
        history = fit(net, X, Y, len(curve), metrics=[scripted], callbacks=callbacks)
        assert (len(history.loss), stopper.best_epoch) == (epochs, best)
        assert_array_equal(weights_of(net), kept[best - 1])


@pytest.mark.parametrize("own_layer", [False, True])
def test_early_stopping_watches_the_validation_loss(own_layer):
    net = Network([TextbookDense(normal(4, 2) / 100)], "mse", seed=0) if own_layer else mlp(4, 2)
    net.layers[0].weights = normal(4, 2) / 100
    options = {"optimizer": SGD(0.01), "validation": (X, Y / 3), "callbacks": [EarlyStopping(3)]}
    history = fit(net, X, Y, 100, **options)
    assert history.loss[-1] == min(history.loss)
    assert history.val_loss[-4] == min(history.val_loss) < history.val_loss[0]
    assert net.evaluate(X, Y / 3) == min(history.val_loss)
