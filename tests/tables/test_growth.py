"""An encoder over the chunks of a stream, and its stored form."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.tables.support import chosen, declared, dense, frame_of
from xpnn.io.migration.encoder import array_description, frame_encoder_description
from xpnn.tables.encoder import TableEncoder


def streamed(library, *chunks):
    """The last chunk's matrix, and the encoder."""
    first, *later = (frame_of(library, c=chunk) for chunk in chunks)
    matrix, encoder = TableEncoder.fit(first, is_chunk=True)
    for chunk in later:
        matrix, encoder = encoder.grow(chunk)
    return matrix, encoder


def test_what_is_new_gets_columns_at_the_end(library):
    first = frame_of(library, town=["Rye", "Ely"], size=[1.0, 3.0])
    later = frame_of(library, town=["Ayr", None, "Rye"], size=[None, 5.0, 6.0])
    before, encoder = TableEncoder.fit(first)
    matrix, grown = encoder.grow(later)
    assert encoder.names() == ["size", "town=Ely", "town=Rye"]
    assert grown.names() == [*encoder.names(), "size is missing", "town=Ayr", "town is missing"]
    assert matrix.tolist() == [[2, 0, 0, 1, 1, 0], [5, 0, 0, 0, 0, 1], [6, 0, 1, 0, 0, 0]]
    assert_array_equal(grown.transform(first), np.pad(before, [(0, 0), (0, 3)]))
    assert grown.grow(later)[1] is grown.grow(first)[1] is grown


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_an_array_gets_a_flag_with_its_first_gap(form):
    clean = form([[1.0, 2.0], [3.0, 8.0]])
    encoder = TableEncoder.fit(clean)[1]
    assert encoder.grow(clean)[1] is encoder
    assert dense(encoder.grow(form([[0, np.nan]]))[0]).tolist() == [[0, 5, 1]]


def test_a_column_of_gaps_may_turn_out_numeric(library):
    matrix, encoder = streamed(library, [None, None], [4.0, None, 8.0])
    assert encoder.names() == ["c", "c is missing"]
    assert matrix.tolist() == [[4, 0], [6, 1], [8, 0]]


def test_a_column_of_gaps_may_turn_out_categorical(library):
    with pytest.warns(UserWarning, match="never saw.*'a' in 1 row"):
        assert chosen(streamed(library, [None])[1], frame_of(library, c=["a"])) == [""]
    encoder = streamed(library, [None, None], ["a", None, "none"], [7])[1]
    served = frame_of(library, c=["A", "7", "", "none"])
    assert chosen(encoder, served) == ["c=a", "c=7", "c is missing", "c=none"]


def test_words_after_digits_become_categories(library):
    with pytest.warns(UserWarning, match="'c', which held numbers, words such as '2A'"):
        matrix, encoder = streamed(library, [1, 2, 3], ["3", "2A"], ["2B", "1", "2A"])
    assert encoder.names() == ["c", "c=2A", "c=2B"]
    assert matrix.tolist() == [[2, 0, 1], [1, 0, 0], [2, 1, 0]]
    with pytest.raises(ValueError, match="holds numbers, but also '12 kg'"):
        streamed(library, [1, 2, 3], [*map(str, range(30)), "12 kg"])


def test_a_later_chunk_may_be_spelt_otherwise(library):
    assert streamed(library, ["01", "x"], [1.0, 2.0])[1].names() == ["c=01", "c=x", "c=2"]
    with pytest.warns(UserWarning, match="'Rye' = 'RYE', 'NA' = a gap"):
        assert streamed(library, ["Rye", "NA"], ["RYE", None])[0].tolist() == [[1, 0], [0, 1]]
    chunks = [declared(library, [value], ["MB", "Mb"]) for value in ("MB", "Mb")]
    assert streamed(library, *chunks)[1].names() == ["c=MB", "c=Mb"]


def test_a_small_first_chunk_is_not_taken_for_identifiers(pd):
    chunk = frame_of(pd, state=[f"state {i}" for i in range(20)], shop_id=range(20))
    assert TableEncoder.fit(chunk, is_chunk=True)[0].shape == (20, 21)


def test_identifiers_in_a_stream_are_named(pd):
    names = [f"user-{i}" for i in range(1000)]
    for chunks in [names[:100]], [names[:5], names[5:200]]:
        with pytest.raises(ValueError, match="'c' looks like an identifier"):
            streamed(pd, *chunks)
    with pytest.warns(UserWarning, match="'c' has 1000 values"):
        streamed(pd, *(names[start : start + 50] for start in range(0, 1000, 50)))


def test_a_description_is_plain_and_whole(pd):
    def plain(value):
        assert type(value) is np.ndarray
        assert value.dtype.kind in "if"
        return value.tolist()

    unit = declared(pd, ["MB", "MB"], ["MB", "Mb"])
    first = frame_of(pd, size=np.float32([1, 2]), unit=unit, code=["1", "01"])
    later = frame_of(pd, size=[None, 3], unit=["GB", None], code=["01", "x"])
    matrix, encoder = TableEncoder.fit(first)[1].grow(later)
    copy = TableEncoder.from_description(json.loads(json.dumps(encoder.describe(), default=plain)))
    assert copy.names() == encoder.names()
    assert_array_equal(copy.transform(later), matrix, strict=True)
    with pytest.warns(UserWarning, match="'Mb'"):
        copy.transform(later.assign(unit="Mb"))
    with pytest.raises(ValueError, match="could be any"):
        copy.transform(later.assign(code=1))


def test_the_first_releases_encoder(pd):
    frame = pd.DataFrame({0: ["yes", " Yes", "NA", None, ""], 1: [1, 2, None, 4, 9]})
    attributes = {
        "labels": [0, 1],
        "_codes": {0: {"": 0, "NA": 1, "Yes": 2, "yes": 3, None: 4}},
        "_numeric": [1],
        "_dtype": np.float64,
        "_flagged": np.array([0]),
        "_fill": np.array([3.0]),
    }
    encoder = TableEncoder.from_description(frame_encoder_description(attributes))
    assert encoder.names() == ["1", "1 is missing", "0=", "0=NA", "0=Yes", "0=yes", "0 is missing"]
    expected = np.c_[[1, 2, 3, 4, 9], [0, 0, 1, 0, 0], np.eye(5)[[3, 2, 1, 4, 0]]]
    assert_array_equal(encoder.transform(frame), expected)
    assert encoder.grow(frame)[1] is encoder


def test_the_first_releases_estimator_of_an_array():
    encoder = TableEncoder.from_description(array_description(np.array([3.0, 4.0]), np.float32))
    assert encoder.transform(np.array([[1, np.nan]])).tolist() == [[1, 4]]
