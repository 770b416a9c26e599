"""A value means what it meant in training."""

import unicodedata
from decimal import Decimal

import numpy as np
import pytest

from tests.tables.support import chosen, declared, fitted, frame_of
from xpnn.tables.encoder import TableEncoder

GAPS = [None, "", " ", "NA", "n/a", "#N/A", "null", "NaN", "None", "?", "-", "#NA", "NaT", "\\N"]
SAME = [
    ("Yes", " YES\t"),
    ("Zürich", unicodedata.normalize("NFD", "ZÜRICH")),
    ("straße", "STRASSE"),
    ("New York", "\N{FULLWIDTH LATIN CAPITAL LETTER N}ew\N{NO-BREAK SPACE}york"),
    ("1", "1.0"),
    ("1", "01"),
    ("-2", "\N{MINUS SIGN}2.0"),
    ("1000", "1e3"),
    ("1.0", 1),
    ("01", 1.0),
    ("2.50", Decimal("2.5")),
    ("0.1", float(np.float32(0.1))),
    ("TRUE", True),
    ("9007199254740993", 9007199254740993),
    ("inf", "INF"),
    ("Diyarbak\N{LATIN SMALL LETTER DOTLESS I}r", "DIYARBAKIR"),
    ("İstanbul", "istanbul"),
]
DIFFERENT = [
    ("9007199254740993", "9007199254740992"),
    ("9007199254740993", 9007199254740992),
    ("0.1", "0.1000000001"),
    ("102", "10²"),
    ("12", "1_2"),
    ("inf", "Infinity"),
    ("cote", "côte"),
]


def encoder_of(library, values):
    return TableEncoder.fit(frame_of(library, c=values))[1]


@pytest.mark.parametrize(("one", "other"), SAME, ids=ascii)
def test_another_spelling_is_the_same_category(library, one, other):
    for trained, served in (one, other), (other, one):
        if isinstance(trained, str | None):
            encoder = encoder_of(library, [trained, "word"])
            (expected,) = set(encoder.names()) - {"c=word"}
            assert chosen(encoder, frame_of(library, c=[served])) == [expected]


@pytest.mark.parametrize(("trained", "served"), DIFFERENT, ids=ascii)
def test_a_value_that_only_looks_alike_is_unseen(library, trained, served):
    encoder = encoder_of(library, [trained, "word"])
    with pytest.warns(UserWarning, match="never saw"):
        assert chosen(encoder, frame_of(library, c=[served])) == [""]


@pytest.mark.parametrize("trained", [None, "", "?", "N/A", "null", "\\N"])
def test_any_spelling_of_a_gap_is_the_gap(library, trained):
    encoder = encoder_of(library, [trained, "word"])
    (expected,) = set(encoder.names()) - {"c=word"}
    assert set(chosen(encoder, frame_of(library, c=GAPS))) == {expected}


@pytest.mark.parametrize("label", ["None", "NA", "-", "."])
def test_a_gap_is_taken_for_what_may_be_a_label_only_with_a_warning(library, label):
    served = frame_of(library, c=[None, "?", label.upper()])
    with pytest.warns(UserWarning, match=rf"holds a gap, '\?' in 2 rows, taken for '{label}'"):
        assert chosen(encoder_of(library, [label, "word"]), served) == [f"c={label}"] * 3
    encoder = encoder_of(library, declared(library, [label, "word"], [label, "word"]))
    with pytest.warns(UserWarning, match=r"never saw.*holds a gap, '\?' in 2 rows"):
        assert chosen(encoder, served) == ["", "", f"c={label}"]


@pytest.mark.parametrize("labels", [["+", "-"], ["Na", "K"], ["Nat", "Nan", "Ann"]], ids=str)
def test_a_gap_is_never_taken_for_a_sure_label(library, labels):
    with pytest.warns(UserWarning, match="never saw.*in 3 rows"):
        assert not any(chosen(encoder_of(library, labels), frame_of(library, c=[None, "", "?"])))


def test_versions_are_not_joined_in_silence(library):
    with pytest.warns(UserWarning, match=r"'c' is read as numbers, so '3.1' = '3.10'"):
        encoder_of(library, ["3.1", "3.10", "3.9"])
    assert encoder_of(library, ["3.10", "3.20", "3", "3.0"]).names() == ["c"]


def test_declared_numbers_are_found_in_text(pd):
    encoder = encoder_of(pd, pd.Categorical(np.float32([0.1, 2, 3])))
    matrix = encoder.transform(frame_of(pd, c=["3.0", "0.1", " 02"]))
    assert matrix.argmax(axis=1).tolist() == [2, 0, 1]


def test_a_numeric_column_is_read_in_any_spelling(library):
    encoder = encoder_of(library, [1.0, 2.0, 6.0, None])
    served = [" 1 ", "1e3", "\N{FULLWIDTH DIGIT FOUR}", "true", *GAPS]
    expected = [[1, 0], [1000, 0], [4, 0], [1, 0]] + [[2, 1]] * len(GAPS)
    assert encoder.transform(frame_of(library, c=served)).tolist() == expected


def test_spellings_in_fit_are_one_category_with_one_warning(library):
    messy = frame_of(
        library, a=["YES", "yes", "yes", "no ", "no", "NA", None], b=["1", "1.0", *"1xxxx"]
    )
    clean = frame_of(library, a=["yes"] * 3 + ["no"] * 2 + [None] * 2, b=[*"111xxxx"])
    with pytest.warns(UserWarning, match=r"'a': 'yes' = 'YES'.*'NA'.*'b': '1' = '1.0'") as caught:
        matrix, encoder = TableEncoder.fit(messy)
    assert len(caught) == 1
    assert encoder.names() == ["a=no", "a=yes", "a is missing", "b=1", "b=x"]
    assert matrix.tolist() == TableEncoder.fit(clean)[0].tolist()


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (["1", "01", "+1"], "c=1"),
        (["1000", "1E3"], "c=1000"),
        (["None", "-", None], "c is missing"),
    ],
    ids=str,
)
def test_spellings_of_a_number_or_a_gap_are_one_unless_declared(library, values, name):
    served = frame_of(library, c=values)
    with pytest.warns(UserWarning, match=f"Spellings.*'{values[0]}' = '{values[1]}'"):
        encoder = encoder_of(library, [*values, "word"])
    assert chosen(encoder, served) == [name] * len(values)
    encoder = encoder_of(library, declared(library, values, [v for v in values if v]))
    assert len(set(chosen(encoder, served))) == len(values)


@pytest.mark.parametrize(
    "values",
    [
        ["Na", "K", None],
        ["+", "-", None],
        ["9007199254740992", "9007199254740993"],
        [9007199254740992, 9007199254740993],
    ],
    ids=str,
)
def test_what_may_be_two_categories_stays_two(library, values):
    expected = ["c is missing" if value is None else f"c={value}" for value in values]
    assert chosen(encoder_of(library, values), frame_of(library, c=values)) == expected


def test_a_declared_categorical_keeps_spellings_apart(library):
    values = ["MB", "Mb", "Mb ", "NA", None, "GB"]
    encoder = encoder_of(library, declared(library, values, [v for v in values if v]))
    served = frame_of(library, c=[*values, "gb", ""])
    expected = ["c=MB", "c=Mb", "c=Mb ", "c=NA", "c is missing", "c=GB", "c=GB", "c is missing"]
    assert chosen(encoder, served) == expected
    with pytest.raises(ValueError, match=r"'c' holds 'mb', which could be .*'MB', 'Mb', 'Mb '"):
        encoder.transform(frame_of(library, c=["mb"]))
    with pytest.raises(ValueError, match=r"holds 'na', which could be .*'NA', None"):
        encoder.transform(frame_of(library, c=["na"]))


@pytest.mark.parametrize(
    ("trained", "served"),
    [(["1", "01"], 1), (["1E3", "1000", "x"], 1000.0), ([2**53, 2**53 + 1], 2.0**53)],
    ids=str,
)
def test_a_number_that_has_lost_its_spelling_is_refused(library, trained, served):
    if isinstance(trained[0], str):
        trained = declared(library, trained, trained)
    with pytest.raises(ValueError, match="could be any of the categories"):
        encoder_of(library, trained).transform(frame_of(library, c=[served]))


def test_a_declared_category_with_no_rows_is_unseen(library):
    encoder = encoder_of(library, declared(library, ["MB", "GB"], ["MB", "GB", "TB", "Mb"]))
    assert encoder.names() == ["c=GB", "c=MB"]
    with pytest.warns(UserWarning, match="'TB', 'Mb' in 2 rows"):
        assert chosen(encoder, frame_of(library, c=["TB", "Mb", "GB"])) == ["", "", "c=GB"]


@pytest.mark.parametrize("repeats", [1, 2000])
def test_unseen_values_give_one_warning_at_the_users_line(library, repeats):
    mlp = fitted(frame_of(library, a=["x", "y"], b=["p", "q"]))
    served = frame_of(library, a=["v", "w", "w"] * repeats, b=["p", None, None] * repeats)
    with pytest.warns(UserWarning, match="never saw") as caught:
        mlp.score(served, np.arange(3 * repeats))
    (warning,) = caught
    assert warning.filename == __file__
    assert f"'a' holds 'w', 'v' in {3 * repeats} rows" in str(warning.message)
    assert f"'b' holds a gap in {2 * repeats} rows" in str(warning.message)
