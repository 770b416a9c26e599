import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score

from tests.support import fit, identity, mlp, normal, regression
from xpnn import ActivationLayer, Network


def echo(width, loss, *last):
    return Network([identity(width), *map(ActivationLayer, last)], loss, dtype="float64")


@pytest.mark.parametrize("rows", [1, 3, 700])
@pytest.mark.parametrize("encode", [np.array, np.vstack, lambda labels: np.eye(3)[labels]])
def test_accuracy_over_classes(rows, encode):
    outputs, labels = normal(rows, 3), np.arange(rows) % 3
    score = echo(3, "cross_entropy").evaluate(outputs, encode(labels), metric="accuracy")
    assert score == accuracy_score(labels, outputs.argmax(axis=1))


@pytest.mark.parametrize(
    ("width", "loss", "last", "no"),
    [
        (1, "binary_cross_entropy", [], 0),
        (1, "binary_cross_entropy", ["sigmoid"], 0),
        (3, "binary_cross_entropy", [], 0),
        (1, "mse", ["sigmoid"], 0),
        (1, "mse", ["tanh"], -1),
    ],
)
def test_accuracy_of_yes_or_no(width, loss, last, no):
    x = normal(200, width)
    truth = x + normal(200, width, seed=1) > 0
    score = echo(width, loss, *last).evaluate(x, np.where(truth, 1, no), metric="accuracy")
    assert score == np.mean((x > 0) == truth)


@pytest.mark.parametrize(("width", "loss"), [(3, "cross_entropy"), (1, "binary_cross_entropy")])
def test_accuracy_refuses_a_class_that_the_network_cannot_give(width, loss):
    with pytest.raises(ValueError, match="row 2"):
        echo(width, loss).evaluate(normal(3, width), [0, 1, 3], metric="accuracy")


@pytest.mark.parametrize(
    "y", [normal(90, seed=1), normal(90, 3, seed=1) * [1, 5, 0] + 2], ids=["flat", "three"]
)
def test_r2_matches_scikit_learn(y):
    outputs = normal(90, y.size // 90)
    score = echo(outputs.shape[1], "mse").evaluate(outputs, y, metric="r2")
    assert score == pytest.approx(r2_score(y, outputs))


def test_r2_sees_a_poisson_networks_rates():
    counts = np.arange(1, 9)
    assert echo(1, "poisson").evaluate(np.log(counts), counts, metric="r2") == pytest.approx(1)


def test_fit_records_each_metric_on_both_sets():
    def worst(y, predictions):
        return np.abs(y - predictions).max()

    (x, y), net = regression(outputs=1), mlp(4, 7, 1)
    sets = {"": (x[:40], y[:40, 0]), "val_": (x[40:], y[40:, 0])}
    history = fit(net, *sets[""], 3, validation=sets["val_"], metrics=["r2", worst])
    for prefix, (inputs, targets) in sets.items():
        predictions = net.predict(inputs)[:, 0]
        assert len(history[prefix + "r2"]) == 3
        assert history[prefix + "r2"][-1] == pytest.approx(r2_score(targets, predictions))
        assert history[prefix + "worst"][-1] == pytest.approx(worst(targets, predictions))


def test_metrics_on_a_held_out_fraction_pair_each_row_with_its_target():
    labels = np.arange(50) % 3
    net = echo(3, "cross_entropy")
    history = fit(net, np.eye(3)[labels], labels, validation=0.3, metrics="accuracy")
    assert history["accuracy"] == history["val_accuracy"] == [1, 1]


@pytest.mark.parametrize(("metric", "width"), [("accuracy", 1), ("accuracy", 3), ("r2", 3)])
def test_a_nan_output_is_not_scored_as_an_answer(metric, width):
    net = echo(width, "mse")
    net.layers[0].bias[0] = np.nan
    assert np.isnan(net.evaluate(normal(5, width), np.eye(width)[[0] * 5], metric=metric))
