import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from tests.support import both_dtypes
from xpnn.backend.cpu.sparse import sparse_affine


@both_dtypes
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("cols", [1, 7, 16, 17, 100, 300])
def test_it_is_scipys_product(cols, index, dtype):
    """With empty rows, and entries that are repeated and out of order."""
    random = np.random.default_rng(0)
    starts = np.cumsum([0, 0, 5, 1, 0, 60, 0]).astype(index)
    parts = random.normal(size=starts[-1]), random.integers(40, size=starts[-1], dtype=index)
    x = sparse.csr_array((*parts, starts), (6, 40))
    matrix, bias = random.normal(size=(cols, 40)).astype(dtype).T, random.normal(size=cols)
    output = sparse_affine(x, matrix, bias)
    assert output.dtype == dtype
    assert_allclose(output, x @ matrix + bias, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("column", [-1, 3])
def test_a_column_out_of_range_is_refused(column):
    x = sparse.csr_array(([1.0], [column], [0, 1]), (1, 3))
    with pytest.raises(ValueError, match="indices must be"):
        sparse_affine(x, np.ones((3, 2)), np.ones(2))
