"""Regrouping the products beside a small table, against PyTorch."""

import numpy as np
import pytest

from tests.layers.twins import check_compiled
from tests.support import both_dtypes
from xpnn import LSTM, ActivationLayer, Embedding, FCLayer, Residual
from xpnn.backend.fusion import drop_unused
from xpnn.backend.lookups import regroup_lookups
from xpnn.backend.recorder import Recorder
from xpnn.runtime.model import Model

TOKENS = 11
FOLLOWERS = {
    "dense": lambda: [FCLayer(7, 70), ActivationLayer("tanh")],
    "lstm": lambda: [LSTM(7, 9)],
    "skipped over": lambda: [Residual([FCLayer(7, 7)])],
    "two readers": lambda: [Residual([FCLayer(7, 5)], shortcut=FCLayer(7, 5))],
    "no product": lambda: [ActivationLayer("tanh")],
}


@both_dtypes
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("followers", FOLLOWERS)
def test_outputs_and_gradients(torch, dtype, parts, followers):
    x = np.random.default_rng(0).integers(TOKENS - 1, size=(13, 17))
    check_compiled(torch, [Embedding(TOKENS, 7), *FOLLOWERS[followers]()], x, dtype, parts)


def products_work(rows):
    model = Model([Embedding(TOKENS, 7), FCLayer(7, 70)], None, np.dtype(float))
    ops = Recorder(np, model.dtype, training=True)
    model.prepare(ops)
    values, backwards = model.forward(ops, ops.empty((rows, 5)))
    error = values[-1]
    for backward in reversed(backwards):
        error = backward(error)
    for gradient in ops.gradients.values():
        ops.copy(gradient, ops.zeros(gradient.shape))
    return sum(op.work for op in drop_unused(regroup_lookups(ops.operations)) if hasattr(op, "b"))


def test_the_products_do_not_grow_with_the_tokens():
    assert products_work(1) < products_work(20) == products_work(200)


@pytest.mark.parametrize("counts", [(40, 9), (9, 40), (9, 9), (9, 300)], ids=str)
def test_two_tables_that_share_their_tokens(torch, counts):
    paths = ([Embedding(count, 7), FCLayer(7, 70)] for count in counts)
    x = np.random.default_rng(0).integers(9, size=(13, 17))
    check_compiled(torch, [Residual(*paths)], x, "float64", parts=2)
