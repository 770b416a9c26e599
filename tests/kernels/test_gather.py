import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import Rig, both_dtypes
from xpnn_kernels.formulas import arithmetic

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SOURCES = ["bool", *INTEGERS, "float16", "float32", "float64", "longdouble", ">f4", ">i2"]


def unaligned(data):
    return np.frombuffer(b"\0" + data.tobytes(), data.dtype, offset=1).reshape(data.shape)


LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    unaligned,
    lambda data: data[::-1, ::-1],
    lambda data: np.repeat(data, 2, axis=0)[::2],
    lambda data: np.repeat(data, 3, axis=1)[:, ::3],
    lambda data: np.broadcast_to(data[:1], data.shape),
    lambda data: np.broadcast_to(data[:, :1], data.shape),
]


def whole_range(source, shape, random):
    source = np.dtype(source)
    if source.kind in "iu":
        native = source.newbyteorder("=")
        info = np.iinfo(native)
        return random.integers(info.min, info.max, shape, native, endpoint=True).astype(source)
    values = random.normal(size=shape)
    return values > 0 if source.kind == "b" else values.astype(source)


@both_dtypes
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=6)
@given(
    rows=st.sampled_from([3, 1, 40]),
    cols=st.sampled_from([129, 1, 7, 64]),
    parts=st.sampled_from([1, 2, 3, 5]),
)
def test_rows_of_any_dtype_and_strides(dtype, source, rows, cols, parts):
    random = np.random.default_rng(0)
    for layout in LAYOUTS:
        data, indices = (
            layout(whole_range(source, (11, cols), random)),
            random.integers(11, size=(3, rows)),
        )
        rig = Rig(dtype, steps=3)
        batches, batch = rig.ops.table((rows, cols))
        rig.ops.map(arithmetic.copy, rig.gather(data, indices), out=[batch])
        rig.run(parts)
        assert_array_equal(batches, data[indices].astype(dtype), strict=True)
