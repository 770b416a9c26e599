"""Copies, and the embedding's lookup and its gradient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.fenced import check_kernel, few, sizes
from tests.support import both_dtypes
from xpnn.backend.operations import Copy, Lookup, ScatterAdd


@both_dtypes
@given(shape=st.tuples(few, sizes, few, sizes), rank=st.integers(1, 4), data=st.data())
def test_copy_between_any_strides(dtype, shape, rank, data):
    shape, layouts = shape[-rank:], st.tuples(st.permutations(range(rank)), st.integers(0, 1))
    source_layout, out_layout = data.draw(layouts), data.draw(layouts)

    def view(make, order, margin):
        whole = make(*(shape[axis] + 2 * margin for axis in order))
        inside = tuple(slice(margin, margin + size) for size in shape)
        return whole.transpose(*np.argsort(order).tolist())[inside]

    def record(stage):
        stage.ops.emit(Copy(view(stage.input, *source_layout), view(stage.output, *out_layout)))

    check_kernel(dtype, record)


def look_up_and_scatter(stage, tokens, count, width):
    column = stage.given(np.reshape(tokens, (-1, 1)))
    stage.ops.emit(Lookup(stage.input(count, width), column, stage.output(len(tokens), width)))
    stage.ops.emit(ScatterAdd(stage.input(len(tokens), width), column, stage.output(count, width)))


@both_dtypes
@given(rows=sizes, count=sizes, width=sizes)
def test_lookup_and_scatter(dtype, rows, count, width):
    tokens = np.random.default_rng(rows).integers(count, size=rows)
    check_kernel(dtype, lambda stage: look_up_and_scatter(stage, tokens, count, width))


@both_dtypes
@pytest.mark.parametrize("token", [-1, 5, 4.5, 1e30, -1e30, np.inf, -np.inf, np.nan])
def test_no_token_leads_outside_the_table(dtype, token):
    check_kernel(dtype, lambda stage: look_up_and_scatter(stage, [2, token, 4], 5, 19))
