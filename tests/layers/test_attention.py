"""Attention in blocks of queries."""

import numpy as np
import pytest

from tests.layers.twins import check_alone, check_compiled
from tests.support import normal
from xpnn import MultiHeadAttention
from xpnn.backend.plan import Plan
from xpnn.backend.recorder import Recorder


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "length", "parts"), [(1, 289, 2), (3, 300, 3), (2, 384, 1)])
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
