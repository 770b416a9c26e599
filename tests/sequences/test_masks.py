"""Padding changes nothing: against each sequence alone, against other padding, and PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.layers.twins import Twin, scrambled
from tests.sequences.models import (
    BY_STEP,
    CLASSES,
    LENGTHS,
    MODELS,
    TOKENS,
    WIDTH,
    Chain,
    RunningSum,
    batch,
    conv,
    network,
    padded,
    sequences,
)
from tests.support import Holder, Spy, fit, in_parts, normal, weights_of
from xpnn import GRU, LSTM, Embedding, FCLayer, Network

EXACT = {"dtype": "float64", "compiled": False}


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_row_gives_what_it_gives_alone(name):
    masked, plain = (network(MODELS[name](), padding, **EXACT) for padding in (0, None))
    alone = [plain.predict(row[None])[0] for row in sequences()]
    for length, before in ((7, 0), (10, 1), (70, 0.97)):
        x = padded(sequences(), length, before)
        outputs = masked.predict(x)
        if name in BY_STEP:
            assert_allclose(outputs[x > 0], np.concatenate(alone), atol=1e-12)
        else:
            assert_allclose(outputs, alone, atol=1e-12)


class Block(xpnn.BaseLayer):
    def __init__(self):
        self.attend, self.dense = xpnn.MultiHeadAttention(WIDTH, 2), FCLayer(WIDTH, WIDTH)
        self.gru = GRU(2 * WIDTH, WIDTH, last_only=True)

    def forward(self, x):
        x = x + self.attend(2 * x - x.mean(axis=-1, keepdims=True))
        x += self.attend(xpnn.gelu(self.dense(x)), np.where(x > 0, x, 1).copy() @ np.eye(WIDTH))
        return self.gru(np.concatenate([x, np.tanh(x)], axis=-1))


def test_a_mask_passes_through_arithmetic_on_plain_arrays():
    embed, block, _ = network([Block()], **EXACT).layers
    alone = [block(embed(row[None]))[0] for row in sequences()]
    assert_allclose(block(embed(padded(sequences(), 9, 0.5))), alone, atol=1e-12)


@pytest.mark.parametrize(
    "move", [lambda x: x[:, ::-1], lambda x: np.roll(x, 1, 1) + 1, lambda x: np.eye(9) @ x]
)
def test_plain_arrays_whose_steps_may_have_moved_need_a_mask(move):
    x, gru = padded(sequences(), 9), GRU(WIDTH, WIDTH)
    moved = FCLayer(WIDTH, WIDTH)(xpnn.relu(move(Embedding(TOKENS, WIDTH, 0)(x))))
    with pytest.raises(ValueError, match="their mask is not known; pass mask="):
        gru(moved)
    assert_allclose(gru(moved, mask=x > 0), gru(np.asarray(moved), mask=x > 0))


@pytest.mark.parametrize("name", ["attention", "residual", "valid convolution"])
def test_nan_at_a_step_that_is_masked_by_hand_spoils_nothing(name):
    layer, x = MODELS[name]()[-1], normal(2, 5, WIDTH)
    mask = np.arange(5) < np.array([[3], [5]])
    filled = (np.where(mask[..., None], x, fill) for fill in (0, np.nan))
    assert_allclose(*(layer(one, mask=mask) for one in filled), equal_nan=False)


@pytest.mark.parametrize("name", ["strided convolution", "attention", "residual", "positions"])
def test_a_mask_passes_between_layers_that_are_called_by_hand(name):
    net, x = network(MODELS[name](), **EXACT), padded(sequences(), 9, 0.5)
    value = x
    for layer in net.layers:
        value = layer(value)
    assert_allclose(value, net.predict(x), atol=1e-12)
    assert (xpnn.mask_of(net.layers[0](x)) == (x > 0)).all()


def trained(name, length, before, **options):
    net, (x, y) = network(MODELS[name](), **options), batch(name, length, before)
    settings = {"validation": (x[:3], y[:3]), "metrics": ["accuracy"], "sample_weight": LENGTHS}
    history = fit(net, x, y, 2, 3, optimizer=xpnn.SGD(0.5), **settings)
    return np.r_[weights_of(net), *history.curves.values()]


@pytest.mark.parametrize("name", MODELS)
def test_training_is_the_same_whatever_the_padding(name):
    expected = trained(name, 7, 0, **EXACT)
    assert_allclose(trained(name, 11, 0.5, **EXACT), expected, atol=1e-12)
    with in_parts(2):
        assert_allclose(trained(name, 9, 1), expected, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_with_no_padding_it_trains_as_with_no_mask(name):
    x = np.stack(sequences([6] * 4))
    y = x % CLASSES if name in BY_STEP else x[:, 0] % CLASSES
    nets = [network(MODELS[name](), padding, **EXACT) for padding in (0, None)]
    assert_allclose(*(net.step(x, y, xpnn.SGD(0.5)) for net in nets), rtol=1e-12)
    assert_allclose(*map(weights_of, nets), atol=1e-12)


@pytest.mark.parametrize("name", ["gru both ways", "strided convolution", "residual", "positions"])
def test_a_row_of_nothing_but_padding_is_harmless(name):
    net, (x, y) = network(MODELS[name](), **EXACT), batch(name, 7)
    x[1] = 0
    assert np.isfinite([net.step(x, y), *weights_of(net), *net.predict(x).ravel()]).all()


@pytest.mark.parametrize("kind", [LSTM, GRU])
@pytest.mark.parametrize("last_only", [False, True])
def test_a_mask_by_hand_is_pytorchs_packed_sequence(torch, kind, last_only):
    (layer,), rnn = scrambled([kind(3, 5, last_only, bidirectional=True)]), torch.nn.utils.rnn
    x, mask = normal(4, 7, 3).astype(float), padded(sequences(), 7) > 0
    twin = Twin(torch, [])
    module = twin.recurrent_module(layer)
    packed = rnn.pack_padded_sequence(twin(x, True), LENGTHS, True, enforce_sorted=False)
    every, last = module(packed)
    expected = rnn.pad_packed_sequence(every, True)[0]
    if last_only:
        expected = torch.cat(list(last[0] if kind is LSTM else last), 1)
    assert_allclose(layer(x, mask=mask), expected.detach(), atol=1e-12)
    pull = normal(*expected.shape, seed=1)
    expected.backward(torch.tensor(pull))
    twin.assert_same_gradients(lambda _, name: layer.gradients[name], layer.backward(pull), float)


def test_batch_norm_has_the_statistics_of_the_steps_that_count(torch):
    (layer,), mask = scrambled([xpnn.BatchNorm(3)]), padded(sequences(), 8, 0.5) > 0
    x, twin = normal(4, 8, 3).astype(float), Twin(torch, [layer])
    expected, pull = twin(x[mask], True), normal(4, 8, 3, seed=1) * mask[:, :, None]
    assert_allclose(layer(x, mask=mask)[mask], expected.detach(), atol=1e-12)
    expected.backward(torch.tensor(pull[mask]))
    error = layer.backward(pull)
    assert not error[~mask].any()
    twin.assert_same_gradients(lambda _, name: layer.gradients[name], error[mask], float)


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy", "cross_entropy"])
def test_losses_and_metrics_are_those_of_the_steps_that_count(loss):
    """They are compared with a network that has a row for each such step."""
    x = padded(sequences(), 9, 0.5)
    y, metric = np.eye(CLASSES)[x % CLASSES], "r2" if loss == "mse" else "accuracy"
    masked, plain = (network([], padding, loss, **EXACT) for padding in (0, None))
    sides = (masked, x, y), (plain, x[x > 0], y[x > 0][:, None])
    assert_allclose(*(net.evaluate(*data) for net, *data in sides))
    assert_allclose(*(net.step(*data, xpnn.SGD(1)) for net, *data in sides))
    assert_allclose(weights_of(masked), weights_of(plain), atol=1e-12)
    expected = plain.evaluate(x[x > 0], y[x > 0][:, None], metric=metric)
    assert_allclose(masked.evaluate(x, y, metric=metric), expected)


def test_a_score_is_the_same_however_its_rows_are_batched():
    net, rows = network([GRU(WIDTH, WIDTH)]), sequences([3, 9, 1, 4, 6, 2, 8, 8, 5])
    whole = padded(rows, 9)
    stream = [(part, part % CLASSES) for part in (padded(rows[:4], 9), padded(rows[4:], 8))]
    for metric in ("loss", "accuracy"):
        expected = net.evaluate(whole, whole % CLASSES, metric=metric)
        assert net.evaluate(stream, metric=metric) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(9,), (9, 5)])
@pytest.mark.parametrize("dtype", [int, float])
def test_the_class_minus_100_is_left_out_as_in_pytorch(torch, shape, dtype):
    """The first calls have none, so they must not be replayed for the later ones."""
    net, x = Network([FCLayer(2, 3)], "cross_entropy", seed=0, device="cpu"), normal(*shape, 2)
    y = np.random.default_rng(0).integers(3, size=shape).astype(dtype)
    for turn in range(10):
        y.flat[::3] = -100 if turn > 4 else 1
        twin = Twin(torch, net.layers)
        logits, classes = twin(x, True).reshape(-1, 3), torch.tensor(y.ravel()).long()
        (expected := torch.nn.functional.cross_entropy(logits, classes)).backward()
        hits = (logits.argmax(1) == classes)[classes >= 0].double().mean().item()
        assert net.evaluate(x, y, metric="accuracy") == pytest.approx(hits)
        assert net.evaluate(x, y) == pytest.approx(expected.item(), rel=1e-5)
        before = net.layers[0].weights.copy()
        assert net.step(x, y, xpnn.SGD(1)) == pytest.approx(expected.item(), rel=1e-5)
        assert_allclose(before - net.layers[0].weights, twin.links[0][2].grad.T, atol=1e-5)


def test_a_batch_in_which_nothing_counts_moves_nothing_and_has_no_score():
    net, x, y = Network([FCLayer(2, 3)], "cross_entropy"), normal(4, 2), np.full(4, -100)
    before = weights_of(net)
    assert net.step(x, y, xpnn.SGD(1)) == 0
    assert_allclose(weights_of(net), before, rtol=0)
    with pytest.raises(ValueError, match="no target counts"):
        net.evaluate(x, y)
    with pytest.raises(ValueError, match="row 1 holds -1"):
        net.evaluate(x, [-100, -1, 0, 0])


class Code(xpnn.BaseLayer):
    def __init__(self, code):
        self.embed, self.lstm = Embedding(TOKENS, WIDTH, 0), LSTM(WIDTH, 2, last_only=True)
        self.code = code

    def forward(self, tokens):
        return self.code(self, tokens, self.embed(tokens) * 2, self.embed(tokens))


def own_attention(layer, tokens, x, vectors):
    scores = np.where((tokens != 0)[:, None], x @ x.swapaxes(1, 2), -1e9)
    return layer.lstm(x + xpnn.softmax(scores) @ x)


def with_a_first_token(layer, tokens, x, vectors):
    return layer.lstm(np.concatenate([np.ones((len(x), 1, WIDTH)), x], axis=1))


def two_sequences(layer, tokens, x, vectors):
    other = layer.embed(tokens[:, 2:])
    return layer.lstm(x) + layer.lstm(other) + layer.lstm(x[:, 1:])


@pytest.mark.parametrize(
    "code",
    [
        own_attention,
        with_a_first_token,
        two_sequences,
        lambda layer, tokens, x, vectors: vectors.sum(axis=1),
        lambda layer, tokens, x, vectors: x[:, 0],
        lambda layer, tokens, x, vectors: layer.lstm(
            np.sin(tokens[..., None] + x), mask=tokens > 1
        ),
    ],
)
def test_a_mask_follows_the_data_through_a_users_code(code):
    net = Network([Code(code)], seed=0, **EXACT)
    alone = [net.predict(row[None])[0] for row in sequences()]
    assert_allclose(net.predict(padded(sequences(), 9)), alone, atol=1e-12)


@pytest.mark.parametrize(
    "code",
    [
        lambda layer, tokens, x, vectors: vectors.mean(axis=1),
        lambda layer, tokens, x, vectors: x.max(axis=1),
        lambda layer, tokens, x, vectors: np.cumsum(x, axis=1),
        lambda layer, tokens, x, vectors: x + xpnn.softmax(x @ x.swapaxes(1, 2)) @ x,
        lambda layer, tokens, x, vectors: layer.lstm(x[:, ::-1]),
        lambda layer, tokens, x, vectors: x - x.mean(axis=0),
        lambda layer, tokens, x, vectors: x.swapaxes(1, 2),
    ],
)
def test_code_that_would_count_the_padding_is_refused(code):
    with pytest.raises(xpnn.TracingError, match=r"test_masks.py.*xpnn.mask_of"):
        Network([Code(code)], **EXACT).predict(padded(sequences(), 9))


def test_one_layers_mask_does_not_excuse_the_next():
    def with_mask(layer, tokens, x, vectors):
        return xpnn.ActivationLayer("tanh")(x, mask=tokens > 0)

    with pytest.raises(xpnn.TracingError, match="mixes the steps"):
        Network([Code(with_mask), Chain(lambda x: x.max(axis=1))], **EXACT).predict([[1, 2, 0]])


def test_masks_pass_from_layer_to_layer_in_a_tuple():
    pair = Code(lambda layer, tokens, x, vectors: (x, vectors))
    net = Network([pair, Chain(lambda pair: pair[0] + pair[1], GRU(WIDTH, 2, True))], **EXACT)
    assert_allclose(net.predict([[0, 1, 2, 0]]), net.predict([[1, 2]]), atol=1e-12)


def test_taking_the_last_step_is_refused_only_if_it_is_padding():
    net = Network([Code(lambda layer, tokens, x, vectors: x[:, -1])], **EXACT)
    assert net.predict(padded(sequences(), 9, before=1)).all()
    with pytest.raises(ValueError, match="takes a step that is padding"):
        net.predict(padded(sequences(), 9))


def test_a_traced_loss_has_to_use_the_mask():
    def squares(y, outputs):
        counts = xpnn.mask_of(outputs)
        return (((outputs - y) ** 2).mean(-1) * counts).sum() / counts.sum()

    x, y = padded(sequences(), 9), normal(4, 9, CLASSES)
    own, built_in = (network([], 0, loss, **EXACT) for loss in (squares, "mse"))
    assert own.step(x, y) == pytest.approx(built_in.step(x, y))
    own.set_loss(lambda y, outputs: ((outputs - y) ** 2).mean())
    with pytest.raises(xpnn.TracingError, match="mask_of"):
        own.step(x, y)


class LastStep(Spy):
    def forward(self, x):
        return x[:, -1]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: conv(3, 2, "same"), "depends on the length of each padded sequence"),
        (lambda: Holder([GRU(WIDTH, WIDTH)]), "no mask or state can pass"),
        (lambda: Chain(Holder([GRU(WIDTH, WIDTH)])), "no mask or state can pass"),
        (LastStep, "changes the steps of padded sequences"),
        (RunningSum, "runs in Python and mixes the steps"),
        (lambda: Chain(RunningSum()), "runs in Python and mixes the steps"),
    ],
)
def test_a_layer_that_cannot_honour_a_mask_says_so(layer, message):
    with pytest.raises(ValueError, match=message):
        network([layer()], **EXACT).predict(padded(sequences(), 9))


def test_bad_masks_and_padding_are_refused():
    layer, x = GRU(2, 2), normal(3, 4, 2)
    with pytest.raises(ValueError, match=r"shape \(n, length\), \(3, 4\), not \(4, 3\)"):
        layer(x, mask=np.ones((4, 3)))
    with pytest.raises(ValueError, match="true or 1 where a step counts"):
        layer(x, mask=np.full((3, 4), -np.inf))
    with pytest.raises(ValueError, match="padding must be a token, from 0 to 4"):
        Embedding(5, 2, padding=5)
    net = network([], **EXACT)
    net.set_loss(lambda y, outputs: 0.0, lambda y, outputs: outputs)
    with pytest.raises(ValueError, match="cannot leave padded steps out"):
        net.step(padded(sequences(), 9), normal(4, 9, CLASSES))
