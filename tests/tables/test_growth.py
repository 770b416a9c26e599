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
    names = [f"user-{i}" for i in range(1005)]
    for chunks in [names[:1000]], [names[:5], names[5:]]:
        with pytest.raises(ValueError, match="'c' looks like an identifier"):
            streamed(pd, *chunks)
    for chunks in [names[at : at + 50] for at in range(0, 1000, 50)], [names[:1000] + names[:50]]:
        with pytest.warns(UserWarning, match="'c' has 1000 values"):
            streamed(pd, *chunks)
    for column in {"c": names[:100]}, {"shop_id": range(100)}:
        with pytest.warns(UserWarning, match="differs in all 100 rows"):
            TableEncoder.fit(frame_of(pd, **column), is_chunk=True)
    with pytest.raises(ValueError, match="'shop_id' looks like an identifier"):
        TableEncoder.fit(frame_of(pd, shop_id=range(1000)), is_chunk=True)


def test_a_stream_takes_as_many_categories_as_one_fit(pd):
    cities = [f"city {i}" for i in np.random.default_rng(0).integers(0, 800, 6000)]
    encoder = streamed(pd, *(cities[at : at + 120] for at in range(0, 6000, 120)))[1]
    assert sorted(encoder.names()) == sorted(TableEncoder.fit(frame_of(pd, c=cities))[1].names())


@pytest.mark.parametrize("first", [["10001", "60601", "94105"], [10001, 60601, 94105]], ids=str)
def test_numbers_that_turn_out_to_be_codes_become_categories(library, first):
    with pytest.warns(UserWarning, match="'c' held numbers, and now holds codes") as caught:
        matrix, encoder = streamed(library, first, ["02134", "10001"], [60601, 2134], ["02134"])
    assert len(caught) == 1
    assert encoder.names() == ["c", "c=02134", "c=10001", "c=60601"]
    assert matrix.tolist() == [[60601, 1, 0, 0]]
    served = frame_of(library, c=[10001, 94105])
    with pytest.warns(UserWarning, match="never saw.*94105 in 1 row"):
        matrix = TableEncoder.from_description(encoder.describe()).transform(served)
    assert matrix.tolist() == [[60601, 0, 1, 0], [60601, 0, 0, 0]]


def test_a_stream_reports_each_spelling_once(library):
    chunks = [["a", "A", "None", "b "]] * 3 + [["a", "A", "B", None, "b"]] * 3
    with pytest.warns(UserWarning, match="Spellings") as caught:
        encoder = streamed(library, *chunks)[1]
    first, second = (str(warning.message) for warning in caught)
    assert "'c': 'a' = 'A'. " in first
    assert "'c': 'b' = 'B', 'None' = a gap. " in second
    copy = TableEncoder.from_description(encoder.describe())
    assert copy.grow(frame_of(library, c=chunks[-1]))[1] is copy
    assert chosen(copy, frame_of(library, c=[None, "A"])) == ["c=None", "c=a"]


@pytest.mark.parametrize(
    "chunks", [(["-", "x"], ["+", None]), (["+", None], ["-"]), (["K", None], ["Na"])], ids=str
)
def test_a_label_and_a_gap_stay_apart_in_any_order(library, chunks):
    values = [*chunks[0], *chunks[1]]
    expected = ["c is missing" if value is None else f"c={value}" for value in values]
    assert chosen(streamed(library, *chunks)[1], frame_of(library, c=values)) == expected


def test_declared_categories_fix_a_streams_width(library):
    first = frame_of(library, c=declared(library, ["b", "c"], [*"cba"]))
    matrix, encoder = TableEncoder.fit(first, is_chunk=True)
    assert matrix.tolist() == [[0, 1, 0], [0, 0, 1]]
    encoder = TableEncoder.from_description(encoder.grow(first)[1].describe())
    with pytest.warns(UserWarning, match="never saw.*'a' in 1 row"):
        assert chosen(encoder, frame_of(library, c=["a"])) == [""]
    for later in declared(library, ["a"], [*"cba"]), ["A"]:
        matrix, grown = encoder.grow(frame_of(library, c=later))
        assert matrix.tolist() == [[1, 0, 0]]
        assert chosen(grown, frame_of(library, c=["a"])) == ["c=a"]


@pytest.mark.parametrize("others", [0, 300])
def test_a_category_is_unseen_until_it_has_a_row_with_weight(pd, others):
    frame = frame_of(pd, c=[*"abq", *(f"x{i}" for i in range(others))] * 3)
    matrix, encoder = TableEncoder.fit(frame)
    encoder = encoder.weighted(None, matrix, (frame.c != "q").to_numpy(float))
    for trained in "a", "q":
        with pytest.warns(UserWarning, match="never saw.*holds 'q' in 1 row"):
            assert chosen(encoder, frame[:3]) == ["c=a", "c=b", ""]
        matrix, grown = encoder.grow(frame)
        encoder = grown.weighted(encoder, matrix, (frame.c == trained).to_numpy(float))
    assert chosen(encoder, frame[:3]) == ["c=a", "c=b", "c=q"]


def test_a_description_is_plain_and_whole(pd):
    def plain(value):
        assert type(value) is np.ndarray
        assert value.dtype.kind in "if"
        return value.tolist()

    unit = declared(pd, ["MB", "MB"], ["MB", "Mb"])
    first = frame_of(pd, size=np.float32([1, 2]), unit=unit, code=pd.Categorical(["1", "01"]))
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
    with pytest.warns(UserWarning, match="median"):
        assert encoder.transform(np.array([[1, np.nan]])).tolist() == [[1, 4]]
