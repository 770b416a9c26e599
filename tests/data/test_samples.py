"""The same numbers train to the same bits, whatever holds them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.support import assert_same_weights, fit, in_parts, mlp

X = np.random.default_rng(0).integers(0, 4, (50, 4)).astype(np.float32)
LABELS, WEIGHTS = X[:, 0] % 3, X[:, 1] + 1


def check_holder(hold):
    net, expected = (mlp(4, 7, 3, loss="cross_entropy") for _ in range(2))
    x, y, weights = hold(X.copy()), hold(LABELS.copy()), hold(WEIGHTS.copy())
    options = {"metrics": ["accuracy"], "validation": 0.2}
    history = fit(net, x, y, sample_weight=weights, **options)
    assert history.curves == fit(expected, X, LABELS, sample_weight=WEIGHTS, **options).curves
    assert_same_weights(net, expected)
    assert type(net.predict(x)) is np.ndarray
    assert_array_equal(net.predict(x), expected.predict(X))


HOLDERS = {
    **{name: lambda a, name=name: a.astype(name) for name in ("u1", "i8", "f2", "f8", ">f4", "O")},
    "list": np.ndarray.tolist,
    "list of rows": list,
    "fortran": np.asfortranarray,
    "backwards": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "unmasked": np.ma.masked_invalid,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_arrays_and_lists(name):
    check_holder(HOLDERS[name])


@pytest.mark.parametrize("dtype", ["float64", "int64", "Int64", "Float32", "category"])
def test_pandas_goes_by_position_not_by_index(optional, dtype):
    pandas = optional("pandas")
    kinds = {1: pandas.Series, 2: pandas.DataFrame}
    check_holder(lambda a: kinds[a.ndim](a, index=range(50, 0, -1)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float64", "Int64", "object"])
def test_a_gap_in_a_frame_is_named(optional, dtype):
    frame = optional("pandas").DataFrame(X).astype({1: dtype, 2: bool})
    frame.iloc[37, 1] = None
    with pytest.raises(ValueError, match="row 37, column 1"):
        mlp().predict(frame)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64", "uint8"])
def test_torch_tensors(torch, dtype):
    def hold(array):
        tensor = torch.tensor(array).to(getattr(torch, dtype))
        return tensor.requires_grad_(tensor.is_floating_point())

    check_holder(hold)


def test_training_leaves_the_users_arrays_alone():
    arrays = [array.astype(np.float64) for array in (X, LABELS, WEIGHTS)]
    fit(mlp(4, 3, loss="cross_entropy"), *arrays[:2], sample_weight=arrays[2], validation=0.2)
    for array, original in zip(arrays, (X, LABELS, WEIGHTS), strict=True):
        assert_array_equal(array, original)


def test_data_edited_between_fits_is_read_afresh():
    x, edited, replaced = X.copy(), mlp(4, 1), mlp(4, 1)
    fit(edited, x, LABELS)
    x += 1
    fit(edited, x, LABELS)
    fit(replaced, X, LABELS)
    fit(replaced, np.asfortranarray(X + 1), LABELS)
    assert_same_weights(edited, replaced)


def with_long_indices(x):
    matrix = sparse.csr_array(x)
    matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
    return matrix


def with_duplicates(x):
    half = sparse.csr_array(x / 2)
    return sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), x.shape)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    "kind",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        lambda x: sparse.coo_array(x.astype("u1")),
        with_long_indices,
        with_duplicates,
    ],
)
def test_sparse_matrices(kind, parts):
    with in_parts(parts):
        check_holder(lambda array: kind(array) if array.ndim == 2 else array)


def test_a_sparse_matrix_may_be_empty_but_not_hold_nan():
    net, x = mlp(), sparse.lil_array((50, 4))
    assert_array_equal(net.predict(x), np.zeros((50, 2)))
    x[3, 1], x[37, 0] = 1, np.nan
    with pytest.raises(ValueError, match="row 37"):
        net.predict(x)
