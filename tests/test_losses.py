import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import (
    LOSSES,
    Spy,
    assert_close,
    assert_same_weights,
    both_dtypes,
    both_paths,
    fit,
    mlp,
    normal,
    regression,
    slopes,
    targets_for,
    weights_of,
)
from xpnn import SGD, ActivationLayer, Network

pytestmark = pytest.mark.filterwarnings("error")

each_loss = pytest.mark.parametrize("loss", LOSSES)
any_rank = pytest.mark.parametrize("shape", [(5, 7), (1, 129), (4, 3, 5)], ids=str)
ABSORBED = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}


def measure(loss, output, y, last=None, weights=None, **options):
    """The loss of this output, and its gradient. `evaluate` must agree with `fit`."""
    spy = Spy()
    net = Network([spy, *([ActivationLayer(last)] if last else [])], loss, **options)
    (value,) = fit(net, output, y, 1, len(y), shuffle=False, sample_weight=weights).loss
    assert_close(net.evaluate(output, y, sample_weight=weights), value, net.dtype)
    return value, spy.errors[0]


def pytorch_terms(torch, loss, output, y):
    functional, y = torch.nn.functional, torch.tensor(y)
    if loss == "cross_entropy":
        y = y.movedim(-1, 1) if y.is_floating_point() else y
        return functional.cross_entropy(output.movedim(-1, 1), y, reduction="none")
    function = {
        "mse": functional.mse_loss,
        "mae": functional.l1_loss,
        "huber": functional.huber_loss,
        "poisson": functional.poisson_nll_loss,
        "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    }[loss]
    return function(output, y.double(), reduction="none")


@both_dtypes
@any_rank
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", [*LOSSES, "probabilities"])
def test_value_and_gradient_match_pytorch(torch, dtype, shape, weighted, kind):
    loss = "cross_entropy" if kind == "probabilities" else kind
    output, y = 2 * normal(*shape).astype(dtype), targets_for(loss, *shape)
    if kind == "probabilities":
        y = np.random.default_rng(0).dirichlet(np.ones(shape[-1]), shape[:-1])
    weights = np.arange(1.0, len(y) + 1) if weighted else None

    leaf = torch.tensor(output, dtype=torch.float64, requires_grad=True)
    each = pytorch_terms(torch, loss, leaf, y).reshape(len(y), -1).mean(dim=1)
    expected = each @ torch.tensor(weights / weights.sum()) if weighted else each.mean()
    expected.backward()
    for last in {None, ABSORBED.get(loss)}:  # a final softmax or sigmoid is never doubled
        value, gradient = measure(loss, output, y, last, weights, dtype=dtype)
        assert_close(value, expected.item(), dtype)
        assert_close(gradient, leaf.grad.numpy(), dtype)


@both_paths
@each_loss
@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 4)], ids=str)
def test_gradient_matches_finite_differences(compiled, loss, shape):
    output, y = normal(*shape), targets_for(loss, *shape)
    options = {"dtype": "float64", "compiled": compiled}
    net = Network([Spy()], loss, **options)
    expected = slopes(lambda: net.evaluate(output, y), output)
    assert_allclose(measure(loss, output, y, **options)[1], expected, atol=1e-8)


@both_paths
@both_dtypes
@pytest.mark.parametrize(
    ("loss", "output", "y", "value", "gradient"),
    [
        ("mse", [-1000, 1000], [0, 0], 1e6, [-1000, 1000]),
        ("mae", [-1000, 1000], [0, 0], 1000, [-0.5, 0.5]),
        ("huber", [-1000, 1000], [0, 0], 999.5, [-0.5, 0.5]),
        ("poisson", [-1000, -1000], [0, 2], 1000, [0, -1]),
        ("cross_entropy", [-1000, 1000], 0, 2000, [-1, 1]),
        ("cross_entropy", [-1000, 1000], [0, 1], 0, [0, 0]),
        ("binary_cross_entropy", [-1000, 1000], [1, 0], 1000, [-0.5, 0.5]),
        ("binary_cross_entropy", [-1000, 1000], [0, 1], 0, [0, 0]),
    ],
)
def test_exact_at_1000(compiled, dtype, loss, output, y, value, gradient):
    for last in {None, ABSORBED.get(loss)}:
        result = measure(loss, [output], [y], last, dtype=dtype, compiled=compiled)
        assert (result[0], result[1].tolist()) == (value, [gradient])


def test_predict_keeps_the_softmax_that_the_loss_absorbs():
    net = Network([ActivationLayer("softmax")], "cross_entropy")
    assert_allclose(net.predict(np.log([[1, 3]])), [[0.25, 0.75]], rtol=1e-6)


def test_class_numbers_and_one_hot_rows_train_alike():
    x, labels = normal(50, 4), np.arange(50) % 3
    nets = []
    for y in (labels, labels[:, None], labels.astype("float32"), np.eye(3, dtype=bool)[labels]):
        nets.append(mlp(4, 7, 3, loss="cross_entropy"))
        fit(nets[-1], x, y)
        assert_same_weights(nets[-1], nets[0])


def test_a_flat_target_is_a_column():
    x, y = regression(outputs=1)
    net = mlp(4, 1, dtype="float64")
    expected = np.mean((net.predict(x) - y) ** 2)
    assert net.evaluate(x, y[:, 0]) == pytest.approx(expected)
    assert fit(net, x, y[:, 0], 1, 50).loss == pytest.approx([expected])
    assert xpnn.mse([1, 2], [[1], [4]]) == 2
    assert xpnn.mse_deriv([1, 2], [[1], [4]]).tolist() == [[0], [2]]


def test_mse_does_not_wrap_unsigned_integers_or_broadcast():
    assert xpnn.mse(np.array([200], np.uint8), np.array([0], np.uint8)) == 40_000
    with pytest.raises(ValueError, match=r"\(3,\).*\(3, 3\)"):
        xpnn.mse(np.zeros(3), np.zeros((3, 3)))


@pytest.mark.parametrize("weights", [None, np.arange(50)], ids=["plain", "weighted"])
def test_a_users_loss_trains_as_the_built_in_one(weights):
    x, y = regression()
    own, built_in = mlp(loss=None, dtype="float64"), mlp(loss="mae", dtype="float64")
    own.set_loss(lambda y, p: np.mean(np.abs(p - y)), lambda y, p: np.sign(p - y) / y.size)
    results = []
    for net in (own, built_in):
        history = fit(net, x, y, optimizer=SGD(0.1), sample_weight=weights, validation=0.2)
        results.append([*history.loss, *history.val_loss, *weights_of(net)])
    assert_close(*results, "float64")


def test_to_categorical():
    assert_array_equal(xpnn.to_categorical([2, 0], 4), [[0, 0, 1, 0], [1, 0, 0, 0]])
    assert_array_equal(xpnn.to_categorical([[1], [0]]), [[0, 1], [1, 0]])
    for bad in (-1, 3, 0.5, np.nan):
        with pytest.raises(ValueError, match="row 1"):
            xpnn.to_categorical([0, bad], 3)
