import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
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


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_absent_entry_hides_no_bad_weight(bad):
    x, matrix = np.array([[0, 1, 0], [2, 0, 0], [2, 0, 1], [0, 0, 0.0]]), np.ones((3, 3))
    matrix[0, 1] = matrix[0, 2] = matrix[2, 2] = bad
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * matrix).sum(axis=1)
    assert_array_equal(sparse_affine(sparse.csr_array(x), matrix, np.zeros(3)), expected)


def test_a_long_row_keeps_its_digits():
    x, matrix = np.full((2, 10**5), 0.1, np.float32), np.ones((10**5, 3), np.float32)
    x[1, 5:] = 0
    output = sparse_affine(sparse.csr_array(x), matrix, np.ones(3))
    assert_allclose(output, x.astype(float) @ matrix + 1, rtol=4e-6)
