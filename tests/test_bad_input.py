"""Each mistake raises before any weight changes, and the message names its cause."""

import numpy as np
import pytest
from scipy import sparse

import xpnn
from tests.support import assert_same_weights, fit, mlp, regression
from xpnn import SGD, ActivationLayer, Adam, Dropout, EarlyStopping, FCLayer, Network

pytestmark = pytest.mark.filterwarnings("error")

X, Y = regression()
LABELS, ONES = np.arange(50) % 2, np.ones(50)


def spoiled(array, value, dtype=float):
    """Rows 37 and 44 are bad."""
    array = array.astype(dtype)
    array.reshape(50, -1)[[37, 44], -1] = value
    return array


def case(name, message, error=ValueError, loss="mse", **arguments):
    return pytest.param(loss, {"x": X, "y": Y, **arguments}, error, message, id=name)


CLASSES = {"loss": "cross_entropy"}
DATA = [
    case("lengths", "x has 50 rows, but y has 49", y=Y[:-1]),
    case("width", r"layer 0, FCLayer\(4, 7\).*\(n, 3\)", x=X[:, :3]),
    case("target width", r"\(50, 4\).*\(50, 2\)", y=X),
    case("classes to mse", r"\(50,\).*\(50, 2\).*cross_entropy", y=LABELS),
    case("column to mse", r"\(50, 1\).*\(50, 2\)", y=LABELS[:, None]),
    case("class too high", "0 to 1.*row 37 holds 2", y=spoiled(LABELS, 2, int), **CLASSES),
    case("class negative", "row 37 holds -1", y=spoiled(LABELS, -1, np.int8), **CLASSES),
    case("class fraction", "row 37 holds 0.5", y=spoiled(LABELS, 0.5), **CLASSES),
    case("class shape", r"\(50, 4\).*\(50,\).*\(50, 2\)", y=X, **CLASSES),
    case("not one-hot", "one-hot.*row 37", y=spoiled(np.eye(2)[LABELS], 3), **CLASSES),
    case("probability", "0 and 1.*row 37", y=spoiled(0 * Y, 2), loss="binary_cross_entropy"),
    case("count", "poisson.*row 37", y=spoiled(0 * Y, -1), loss="poisson"),
    case("nan in x", "x must be finite.*row 37, column 3, holds NaN", x=spoiled(X, np.nan)),
    case("nan in columns", "row 37.*NaN", x=np.asfortranarray(spoiled(X, np.nan))),
    case("nan in halves", "row 37.*NaN", x=spoiled(X, np.nan, np.float16)),
    case("infinity in x", "x must.*row 37.*inf", x=spoiled(X, np.inf, np.float32)),
    case("infinity in y", "y must.*row 37.*-inf", y=spoiled(Y, -np.inf)),
    case("too large for float32", "float32.*row 37", x=spoiled(X, 1e39)),
    case("none in a list", "row 37", x=spoiled(X, None, object).tolist()),
    case("masked", "row 37", x=np.ma.masked_equal(spoiled(X, 99), 99)),
    case("no rows", "x has no rows", x=X[:0], y=Y[:0]),
    case("empty lists", "x has no rows", x=[], y=[]),
    case("no columns", "x has no columns", x=X[:, :0]),
    case("one number", "x must have a row", x=3.0),
    case("no y", "y is missing", y=None),
    case("ragged", "x must be a rectangular", x=[[1, 2], [3]], y=Y[:2]),
    case("words", "y must hold real numbers", TypeError, y=["cat"] * 50),
    case("complex", "x must hold real numbers", TypeError, x=X + 1j),
    case("sparse y", "toarray", TypeError, y=sparse.csr_matrix(Y)),
    case("no loss", "no loss.*'mse'", loss=None),
]
OPTIONS = [
    case("optimizer name", "'adma'.*'sgd'.*'adam'", optimizer="adma"),
    case("optimizer class", "optimizer", TypeError, optimizer=Adam),
    case("schedule", "step 2.*-1", optimizer=SGD(lambda step: 0.1 if step < 2 else -1)),
    case("metric name", "'f1'.*'accuracy', 'r2'", metrics=["f1"]),
    case("metric shape", r"r2.*\(50,\).*\(50, 2\)", y=LABELS, metrics=["r2"], **CLASSES),
    case("callback class", "callback", TypeError, callbacks=[EarlyStopping]),
    case("monitor", "'val_loss'.*'loss'", callbacks=[EarlyStopping(monitor="val_loss")]),
    *(
        case(f"{name} {value!r}", f"{name} must be a whole number", error, **{name: value})
        for name in ("epochs", "batch_size")
        for error, values in ((ValueError, (0, -1, 2.5, np.nan)), (TypeError, ("3", None, True)))
        for value in values
    ),
    *(case(f"fraction {value}", "validation", validation=value) for value in (0, 1, -0.1, np.nan)),
    case("nothing left", "no rows to train on", validation=0.999),
    case("validation nan", "validation.*row 37", validation=(spoiled(X, np.nan), Y)),
    case("validation width", "validation.*layer 0", validation=(X[:, :3], Y)),
    case("validation with no y", "validation.*y is missing", validation=X),
    case("weight count", "sample_weight has 49", sample_weight=ONES[1:]),
    case("weight shape", "sample_weight must be one number a row", sample_weight=Y**2),
    case("weight negative", "sample_weight.*row 37", sample_weight=spoiled(ONES, -1)),
    case("weight nan", "sample_weight.*row 37", sample_weight=spoiled(ONES, np.nan)),
    case("weight zero", "sample_weight is zero", sample_weight=0 * ONES),
]


@pytest.mark.parametrize(("loss", "arguments", "error", "message"), DATA + OPTIONS)
def test_fit(loss, arguments, error, message):
    net = mlp(loss=loss)
    with pytest.raises(error, match=message):
        fit(net, **arguments)
    assert_same_weights(net, mlp())


@pytest.mark.parametrize(("loss", "arguments", "error", "message"), DATA)
def test_evaluate(loss, arguments, error, message):
    with pytest.raises(error, match=message):
        mlp(loss=loss).evaluate(**arguments)


@pytest.mark.parametrize(
    ("x", "message"),
    [(X[:, :3], "layer 0"), (X[0], "layer 0"), (X[:0], "no rows"), (spoiled(X, np.nan), "row 37")],
)
def test_predict(x, message):
    with pytest.raises(ValueError, match=message):
        mlp().predict(x)


def test_a_bad_row_is_found_far_into_a_large_set():
    x = np.zeros((100_000, 4), np.float32)
    x[[77_777, 99_999], 2] = np.nan
    with pytest.raises(ValueError, match="row 77777, column 2"):
        mlp().predict(x)


@pytest.mark.parametrize("lr", [0, -0.1, np.nan, np.inf, "0.1", None])
def test_a_rate_that_makes_no_sense(lr):
    net = mlp()
    for call in (SGD, Adam, xpnn.AdamW, xpnn.RMSprop, lambda lr: net.train(X, Y, 1, lr)):
        with pytest.raises((ValueError, TypeError), match="lr must be"):
            call(lr)
    assert_same_weights(net, mlp())


SETTINGS = [
    (lambda: ActivationLayer("rleu"), ValueError, "'rleu'.*'relu'.*'softplus'"),
    (lambda: mlp(loss="xent"), ValueError, "'xent'.*'mse'.*'cross_entropy'"),
    (lambda: mlp().set_loss(np.subtract, 2), TypeError, "derivative.*must be a function"),
    (lambda: mlp(dtype="float16"), ValueError, "'float16'.*'float32', 'float64'"),
    (lambda: mlp(device="gpu"), ValueError, "'gpu'.*'cpu'.*'cuda'"),
    (lambda: mlp(precision="half"), ValueError, "'half'.*'full'"),
    (lambda: mlp(seed=-1), ValueError, "seed"),
    (lambda: Network([FCLayer]), TypeError, "layer 0"),
    (lambda: fit(Network(loss="mse"), X, Y), ValueError, "no layers"),
    (lambda: fit(mlp(4, 1, **CLASSES), X, LABELS), ValueError, "binary_cross_entropy"),
    (
        lambda: fit(Network([FCLayer(4, 7), Dropout(), FCLayer(8, 2)], "mse"), X, Y),
        ValueError,
        r"layer 2, FCLayer\(8, 2\).*\(n, 7\)",
    ),
    (lambda: FCLayer(0, 3), ValueError, "in_size"),
    (lambda: FCLayer(3, 2.5), ValueError, "out_size"),
    (lambda: Dropout(1), ValueError, "dropout rate"),
    (lambda: Dropout(-0.1), ValueError, "dropout rate"),
    (lambda: SGD(0.1, momentum=1), ValueError, "momentum"),
    (lambda: SGD(0.1, nesterov=True), ValueError, "nesterov needs"),
    (lambda: Adam(clip_norm=0), ValueError, "clip_norm"),
    (lambda: Adam(betas=(0.9, 1)), ValueError, "betas"),
    (lambda: xpnn.AdamW(0.1, -1), ValueError, "weight_decay"),
    (lambda: xpnn.StepDecay(0.1, 0), ValueError, "every"),
    (lambda: xpnn.CosineDecay(0.1, 5, warmup=5), ValueError, "steps"),
    (lambda: xpnn.OneCycle(0.1, 1), ValueError, "steps"),
    (lambda: EarlyStopping(-1), ValueError, "patience"),
]


@pytest.mark.parametrize(("call", "error", "message"), SETTINGS, ids=[s[2] for s in SETTINGS])
def test_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_bare_sample_is_told_how_to_become_a_batch():
    with pytest.raises(ValueError, match=r"shape \(4,\).*x\[None\]"):
        mlp().predict(np.ones(4))


def test_weights_that_were_never_finite_are_not_blamed_on_the_rate():
    net = mlp()
    net.layers[0].weights[0, 0] = np.nan
    with pytest.raises(ValueError, match="before this training began"):
        net.fit(np.ones((5, 4)), np.ones((5, 2)), verbose=False)
