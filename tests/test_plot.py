import io
import json
from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import fit, mlp, normal, regression, run_python
from xpnn import plot
from xpnn.bench.report import Report, Row
from xpnn.bench.workloads import WORKLOADS

pytestmark = pytest.mark.filterwarnings("error")
POINTS = normal(60, 2)
SIDES = (POINTS[:, 0] > 0).astype(int)


@pytest.fixture
def ax(optional):
    return optional("matplotlib.figure").Figure().subplots()


def shown_text(ax):
    """Each line of plain text that a reader sees. A formula would come out in pieces."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    texts = ElementTree.fromstring(svg.getvalue()).findall(".//{*}text")
    return [(text.text or "").lstrip("\u200b") for text in texts]


def results(name="xpnn"):
    rows = [
        Row("torch", "cpu", None, [], None, step_seconds=8e-6),
        Row("jax", "cpu", None, [], "no memory"),
        Row(name, "cpu", None, [], None, step_seconds=2e-6, loss=0.1),
    ]
    return {"reports": [asdict(Report(WORKLOADS["tabular"], "data", 1.0, 1e9, "torch", rows))]}


def test_importing_does_not_load_matplotlib():
    run_python("import sys, xpnn; xpnn.plot.fit; assert 'matplotlib' not in sys.modules")


def test_new_axes_are_made_where_none_are_given(optional):
    pyplot = optional("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    first, second = plot.learning_curves([2, 1]), plot.learning_curves([2, 1])
    assert first.figure is not second.figure
    pyplot.close("all")


def test_learning_curves(ax):
    history = fit(mlp(), *regression(), epochs=3, validation=0.2, metrics=["r2"])
    assert plot.learning_curves(history, metric="r2", ax=ax) is ax
    training, validation = ax.lines
    assert_array_equal(training.get_data(), [[1, 2, 3], history["r2"]])
    assert_array_equal(validation.get_ydata(), history["val_r2"])
    assert training.get_color() == validation.get_color()
    with pytest.raises(ValueError, match="unknown metric 'accuracy'"):
        plot.learning_curves(history, metric="accuracy", ax=ax)


@pytest.mark.parametrize(
    ("curve", "scale"), [([1, 0.5], "linear"), ([1, 1e-3], "log"), ([1, 0, np.nan], "linear")]
)
def test_a_log_scale_hides_no_point(ax, curve, scale):
    assert plot.learning_curves(curve, ax=ax).get_yscale() == scale


def test_an_estimators_curve(ax):
    model = xpnn.LinearRegression(solver="gd").fit(*regression())
    assert_array_equal(plot.learning_curves(model, ax=ax).lines[0].get_ydata(), model.loss_curve_)


def test_a_fit_over_its_data(ax, optional):
    table = optional("pandas").DataFrame({"size": [1, 2, 4], "price": [3, 5, 9]})
    model = xpnn.LinearRegression().fit(table[["size"]], table["price"])
    assert plot.fit({"line": model, "sine": np.sin}, table[["size"]], table["price"], ax=ax) is ax
    x = ax.lines[0].get_xdata()
    assert (x.min(), x.max()) == (1, 4)
    assert_allclose([line.get_ydata() for line in ax.lines], [2 * x + 1, np.sin(x)])
    assert_array_equal(ax.collections[0].get_offsets(), table)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("size", "price")


def network(loss, weights, bias, *activations):
    layer = xpnn.FCLayer(2, len(weights))
    layer.weights, layer.bias = np.array([weights, np.zeros(len(weights))]), np.array(bias)
    return xpnn.Network([layer, *map(xpnn.ActivationLayer, activations)], loss)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (lambda x: np.where(x[:, 0] > 0, "b", "a"), np.array(["a", "b"])[SIDES]),
        (lambda x: 1.0 * (x[:, 0] > 0), SIDES),
        (lambda x: x[:, 0], 2 * SIDES - 1),
        (network("mse", [1], [0.5]), SIDES[:, None]),
        (network("binary_cross_entropy", [1], [0]), SIDES),
        (network("binary_cross_entropy", [1], [0], "sigmoid"), SIDES.astype(bool)),
        (network("cross_entropy", [-1, 1], [0, 0]), np.eye(2)[SIDES]),
        (network("cross_entropy", [-1, 1], [0, 0]), np.array(["a", "b"])[SIDES]),
    ],
)
def test_the_boundary_lies_where_the_model_changes_its_mind(ax, model, y):
    assert plot.decision_boundary(model, POINTS, y, resolution=50, ax=ax) is ax
    (image,) = ax.images
    is_right = np.linspace(*image.get_extent()[:2], 50) > 0
    assert_array_equal(image.get_array(), np.tile(is_right, (50, 1)))
    for side, dots in enumerate(ax.collections):
        assert_array_equal(dots.get_offsets(), POINTS[side == SIDES])
        assert_allclose(dots.get_facecolor()[0], image.to_rgba(side))


@pytest.mark.parametrize("shape", [(16,), (4, 5), (1, 4, 5), (3, 4, 5)])
def test_image_predictions_mark_the_mistakes(ax, shape):
    images = np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8)
    scores, options = np.eye(2)[[0, 1, 1, 0, 0]], {"class_names": ["cat", "dog"], "count": 3}
    assert plot.image_predictions(images, scores, [0, 0, 1, 1, 1], ax=ax, **options) is ax
    assert [text.get_text() for text in ax.texts] == ["cat", "dog\nnot cat", "dog"]
    assert [text.get_color() == "tab:red" for text in ax.texts] == [False, True, False]
    expected = images[2].transpose(1, 2, 0) if len(shape) == 3 else images[2]
    assert np.corrcoef(ax.images[2].get_array().ravel(), expected.ravel())[0, 1] > 0.9999


def test_a_u_matrix_labels_each_unit_by_what_it_wins(ax):
    som = xpnn.SelfOrganizingMap(2, 3, random_state=0).fit(POINTS)
    corner, edge = som.weights_[0, 2], som.weights_[1, 1]
    assert plot.u_matrix(som, [corner, corner, corner, edge], list("abbc"), ax=ax) is ax
    assert_array_equal(ax.images[0].get_array(), som.u_matrix())
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(2, 0): "b", (1, 1): "c"}


def test_the_benchmarks_bars(ax, tmp_path):
    (path := tmp_path / "results.json").write_text(json.dumps(results()), encoding="utf-16")
    assert plot.benchmark(path, ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == [1, 0.25, 0]
    assert [tick.get_text()[:3] for tick in ax.get_yticklabels()] == ["xpn", "tor", "jax"]
    assert {"tabular", "2.0 µs", "8.0 µs, diverged", "failed"} <= set(shown_text(ax))


@pytest.mark.parametrize("label", ["$5 to $10", r"$\bad{$", "_hidden", r"a\$b"])
def test_labels_stay_text(ax, label):
    som = xpnn.SelfOrganizingMap(1, 1).fit(POINTS)
    labels = np.array([label, "other"])[SIDES]
    plot.learning_curves({label: [2, 1]}, ax=ax)
    plot.fit({label: np.sin}, [1, 2], [1, 2], ax=ax)
    plot.decision_boundary(lambda x: np.full(len(x), label), POINTS, labels, resolution=2, ax=ax)
    ax.legend()
    others = [ax.figure.add_subplot() for _ in range(3)]
    plot.image_predictions(np.zeros((1, 4)), [label], ax=others[0])
    plot.u_matrix(som, POINTS[:1], [label], ax=others[1])
    plot.benchmark(results(label), ax=others[2])
    assert shown_text(ax).count(label) == 5
    assert f"{label} (cpu)" in shown_text(ax)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.fit(np.sin, POINTS, SIDES), r"x must have shape \(n, 1\), not \(60, 2\)"),
        (lambda: plot.fit(np.sin, [1, 2], [1]), "x has 2 rows, but y has 1"),
        (lambda: plot.decision_boundary(np.sin, POINTS, [0]), "y must have 60 rows"),
        (lambda: plot.image_predictions(np.zeros((1, 8, 8, 3)), [0]), "channels-last"),
        (lambda: plot.image_predictions(np.zeros((1, 4)), [-1], class_names="ab"), "class -1"),
        (lambda: plot.learning_curves(mlp()), "pass the History"),
        (lambda: plot.benchmark({}), "no reports"),
    ],
)
def test_bad_input(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
