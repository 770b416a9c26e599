"""Attention in blocks and tiles, with padding, and to a context."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.layers.twins import check_alone, check_compiled, scrambled
from tests.support import normal
from xpnn import SGD, BaseLayer, Embedding, MultiHeadAttention, Network
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "length", "parts"), [(1, 577, 2), (3, 385, 3), (2, 384, 1)])
def test_a_long_sequence_matches_pytorch(torch, causal, count, length, parts):
    x = normal(count, length, 12)
    check_alone(torch, MultiHeadAttention(12, 3, causal), x)
    check_compiled(torch, [MultiHeadAttention(12, 3, causal)], x, "float64", parts)


def recorded(length, causal):
    ops = Recorder(np, np.dtype("float32"), training=True)
    y, backward = MultiHeadAttention(64, 4, causal).apply(ops, ops.zeros((1, length, 64)))
    ops.copy(backward(y), ops.zeros(y.shape))
    return Plan(ops.operations, compiled=True)


@pytest.mark.parametrize("causal", [False, True])
def test_memory_is_linear_in_the_length(causal):
    assert recorded(6000, causal).arena.size < 4.2 * recorded(1500, causal).arena.size


def test_the_masked_half_is_skipped():
    causal, full = (sum(op.work for op in recorded(6000, c).operations) for c in (True, False))
    assert causal < 0.55 * full


class Across(BaseLayer):
    def __init__(self, context):
        self.embedding, self.attention = scrambled(
            [Embedding(9, 6, padding=0), MultiHeadAttention(6, 2)]
        )
        self.context = context

    def forward(self, x, other):
        if self.context == "none":
            return self.attention(self.embedding(other))
        mask = other > 0 if self.context == "masked by hand" else None
        return self.attention(self.embedding(x), self.embedding(other), mask=mask)


def in_pytorch(torch, layer, x, other):
    """The output, and the tensors that stand for the layer's weights."""
    own = layer.attention
    arrays = layer.embedding.weights, own.qkv_weights, own.qkv_bias, own.out_weights, own.out_bias
    table, qkv, qkv_bias, out, out_bias = weights = [
        torch.tensor(array, requires_grad=True) for array in arrays
    ]
    names = "in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"
    y, _ = torch.func.functional_call(
        torch.nn.MultiheadAttention(6, 2, batch_first=True),
        dict(zip(names, (qkv.T, qkv_bias, out.T, out_bias), strict=True)),
        (table[x], table[other], table[other], torch.tensor(other == 0)),
    )
    return y, arrays, weights


def tokens(length, seed):
    """Padded before, after and in between."""
    x = np.random.default_rng(seed).integers(9, size=(3, length))
    x[0, : length // 2] = x[1, length // 3 :] = 0
    x[0, -1] = x[1, 0] = 1
    return x


@pytest.mark.parametrize(
    ("context", "length"),
    [("none", 7), ("none", 450), ("padded", 7), ("padded", 450), ("masked by hand", 7)],
)
def test_padded_keys_and_a_context_train_as_in_pytorch(torch, context, length):
    other = tokens(length, 0)
    x = other if context == "none" else tokens(length * 3 // 4, 1)
    net = Network([layer := Across(context)], "mse", dtype="float64", seed=0)
    expected, arrays, weights = in_pytorch(torch, layer, x, other)
    inputs, counts, y = {"x": x, "other": other}, x > 0, normal(*x.shape, 6).astype(float)
    assert_allclose(net.predict(inputs)[counts], expected.detach()[counts], atol=1e-12)
    loss = ((expected - torch.tensor(y))[counts] ** 2).mean()
    loss.backward()
    assert_allclose(net.step(inputs, y, SGD(1)), loss.item())
    for array, tensor in zip(arrays, weights, strict=True):
        assert_allclose(array, (tensor - tensor.grad).detach(), atol=1e-12)


def test_a_context_by_hand(torch):
    layer, x, other = Across("padded"), tokens(5, 1), tokens(7, 0)
    table = layer.embedding.weights
    y = layer.attention(table[x], table[other], mask=other > 0)
    assert_allclose(y, in_pytorch(torch, layer, x, other)[0].detach(), atol=1e-12)
    with pytest.raises(ValueError, match="is causal"):
        MultiHeadAttention(6, 2, causal=True)(table[x], table[other])
    with pytest.raises(ValueError, match="3 sequences, but its context has 1"):
        layer.attention(table[x], table[other[:1]])


@pytest.mark.parametrize("context", ["none", "padded"])
def test_padded_keys_and_a_context_in_onnx(optional, tmp_path, context):
    net, inputs = Network([Across(context)], seed=0), {"x": tokens(7, 1), "other": tokens(7, 0)}
    expected = net.predict(inputs)
    net.export_onnx(path := tmp_path / "model.onnx")
    (y,) = optional("onnxruntime").InferenceSession(path).run(None, inputs)
    counts = inputs["x" if context == "padded" else "other"] > 0
    assert_allclose(y[counts], expected[counts], atol=1e-5)
