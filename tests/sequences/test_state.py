"""A sequence that comes in pieces gives what it gives whole."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.layers.twins import Twin, scrambled
from tests.sequences.models import (
    CAUSAL,
    WIDTH,
    Chain,
    RunningSum,
    conv,
    network,
    padded,
    sequences,
)
from tests.support import Holder, normal, weights_of
from xpnn import GRU, LSTM, Network, PositionEmbedding, State

X = np.stack(sequences([40] * 3))


def in_pieces(net, x, cuts, state=None):
    state = state or State()
    return np.concatenate([net.predict(part, state=state) for part in np.split(x, cuts, 1)], 1)


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("compiled", [True, False])
def test_pieces_give_what_the_whole_does(name, compiled):
    net = network(CAUSAL[name](), None, compiled=compiled)
    for cuts in (range(3, 40), [1, 18, 19]):
        assert_allclose(in_pieces(net, X, cuts), net.predict(X), atol=1e-5)


@pytest.mark.parametrize("name", CAUSAL)
def test_prompts_of_several_lengths_go_on_together(name):
    net, state, prompts = network(CAUSAL[name]()), State(), sequences([2, 6, 4])
    net.predict(padded(prompts, 7, 0.5), state=state)
    for prompt, rest, outputs in zip(prompts, X, in_pieces(net, X[:, :3], 3, state), strict=True):
        assert_allclose(outputs, net.predict([[*prompt, *rest[:3]]])[0, -3:], atol=1e-5)


@pytest.mark.parametrize("name", CAUSAL)
def test_states_and_their_copies_take_turns(name):
    net, first = network(CAUSAL[name](), None), State()
    whole, other = net.predict(X), net.predict(np.c_[X[:, :3], X[::-1, 3:]])
    in_pieces(net, X[:, :3], 3, first)
    second, third = first.copy(), pickle.loads(pickle.dumps(first))
    for step in range(3, 6):
        for state, x, expected in ((first, X, whole), (second, X[::-1], other), (third, X, whole)):
            outputs = net.predict(x[:, step], state=state)
            assert_allclose(outputs[:, 0], expected[:, step], atol=1e-5)


def test_padding_changes_no_step_of_a_convolution_that_goes_on():
    def trained(*paddings):
        net, state = network([conv(3, 1, "causal"), conv(2, 1, "causal")], compiled=False), State()
        for lengths in ([1, 4, 2], [3, 1, 2]):
            x = padded(sequences(lengths), *paddings)
            net.step(x, x % 3, xpnn.SGD(1), state=state)
        return weights_of(net)

    assert_allclose(trained(4, 0), trained(7, 0.7), atol=1e-5)


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_steps_with_a_state_are_truncated_backpropagation(torch, kind):
    (layer,), state, last = scrambled([kind(2, 3)]), State(), None
    net = Network([layer], "mse", device="cpu")
    for seed in range(3):
        x, y, twin = normal(4, 5, 2, seed=seed), normal(4, 5, 3), Twin(torch, [])
        outputs, last = twin.recurrent_module(layer)(torch.tensor(x).double(), last)
        last = tuple(part.detach() for part in last) if kind is LSTM else last.detach()
        (loss := ((outputs - torch.tensor(y)) ** 2).mean()).backward()
        before = {name: getattr(layer, name).copy() for name in layer.named_parameters()}
        assert net.step(x, y, xpnn.SGD(1), state=state) == pytest.approx(loss.item(), rel=1e-5)
        for _, name, tensor, turn in twin.links:
            assert_allclose(before[name] - getattr(layer, name), turn(tensor.grad.numpy()), 0, 1e-6)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: GRU(WIDTH, WIDTH // 2, bidirectional=True), "GRU.*needs all the steps"),
        (lambda: Chain(xpnn.GlobalAvgPool()), "GlobalAvgPool.*needs all the steps"),
        (lambda: conv(3, 1, "same"), 'needs padding="causal"'),
        (lambda: Holder([GRU(WIDTH, WIDTH)]), "no mask or state can pass"),
    ],
)
def test_a_layer_that_cannot_go_on_says_so(layer, message):
    with pytest.raises(ValueError, match=message):
        network([layer()], None).predict(X, state=State())


class Code(xpnn.BaseLayer):
    def __init__(self, code):
        self.code, self.gru = code, GRU(WIDTH, WIDTH)

    def forward(self, x):
        return self.code(self.gru(x))


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x + np.sin(np.arange(x.shape[1]))[:, None],
        lambda x: np.cumsum(x, axis=1),
        lambda x: x - x.mean(axis=1, keepdims=True),
        lambda x: x[:, 0],
    ],
)
def test_a_users_code_that_needs_earlier_steps_is_refused(code):
    with pytest.raises(ValueError, match="which a state cannot carry"):
        network([Code(code)], None).predict(X[:, :1], state=State())


@pytest.mark.parametrize(
    "layer",
    [RunningSum, lambda: Chain(RunningSum()), lambda: Chain(lambda x: np.maximum.accumulate(x, 1))],
)
def test_so_is_code_that_runs_in_python(layer):
    with pytest.raises(ValueError, match="which a state cannot carry"):
        network([layer()], None).predict(X[:, :1], state=State())


class Decoder(xpnn.BaseLayer):
    def __init__(self, code):
        self.code, self.gru, self.attend = code, GRU(4, 4), xpnn.MultiHeadAttention(4, 2)

    def forward(self, x, gain, context):
        return self.code(self, self.gru(x * gain[..., None]), context)


def test_in_a_dict_a_context_is_given_whole_and_the_rest_in_pieces():
    x, gain, context = normal(2, 7, 4), normal(2, 7), normal(2, 5, 4)

    def run(net, steps=slice(None), state=None):
        inputs = {"x": x[:, steps], "gain": gain[:, steps], "context": context}
        return net.predict(inputs, state=state)

    net, state = Network([Decoder(lambda own, x, c: own.attend(x, c))], compiled=False), State()
    pieces = [run(net, steps, state) for steps in (slice(5), slice(5, 7))]
    assert_allclose(np.concatenate(pieces, 1), run(net), atol=1e-5)
    for code in (lambda own, x, c: np.cumsum(x, 1), lambda own, x, c: own.attend(x, own.gru(c))):
        with pytest.raises(ValueError, match="which a state cannot carry"):
            run(Network([Decoder(code)]), state=State())


def test_a_users_code_may_take_the_last_step():
    net, state = network([Code(lambda x: (x * np.arange(WIDTH))[:, -1])], None), State()
    net.predict(X[:, :30], state=state)
    assert_allclose(net.predict(X[:, 30:], state=state), net.predict(X), atol=1e-5)


def test_a_refused_call_leaves_the_state_as_it_was():
    net, state = network([PositionEmbedding(40, WIDTH), GRU(WIDTH, WIDTH)], None), State()
    in_pieces(net, X[:, :39], 39, state)
    with pytest.raises(ValueError, match="tokens must be whole numbers from 0 to 6"):
        net.predict(X[:, :1] + 7, state=state)
    with pytest.raises(ValueError, match=r"too long for PositionEmbedding.*39 steps"):
        net.predict(X[:, :2], state=state)
    with pytest.raises(ValueError, match="another number of rows"):
        net.predict(X[:2, :1], state=state)
    with pytest.raises(TypeError, match=r"state must be an xpnn\.State"):
        net.predict(X, state={})
    assert_allclose(net.predict(X[:, 39:], state=state), net.predict(X)[:, 39:], atol=1e-5)
