"""The matrix of numbers and codes that the Tabular estimators read."""

import datetime as dt
import math
import pickle
from collections import OrderedDict
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.tables.support import frame_of
from xpnn.tables import calendar
from xpnn.tables.coding import Coder

NAN, ROWS = math.nan, 300  # more than are read cell by cell
COLUMNS = {
    "area": [40.0, None, 75.0] * 100,
    "town": ["Rye", "Ayr", None] * 100,
    "zone": [7, 3, 3] * 100,
}
EXPECTED = [[40, 1, 1], [NAN, 0, 0], [75, 2, 0]] * 100
MOMENTS = [dt.datetime(2019, 12, 30, 6) + dt.timedelta(hours=61.5 * row) for row in range(ROWS)]


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.fixture
def coder():
    return Coder.fit(COLUMNS, ["zone"])[1]


@pytest.mark.parametrize("declared", [["zone"], "zone", [-1], [False, False, True]], ids=str)
def test_numbers_keep_their_gaps_and_named_integers_are_codes(library, declared):
    matrix, coder = Coder.fit(frame_of(library, **COLUMNS), declared)
    assert_array_equal(matrix, EXPECTED)
    assert (coder.sizes, coder.places.tolist()) == ([3, 2], [0, 1, 2])


@pytest.mark.parametrize("rows", [1, 3, ROWS])
def test_every_form_is_matched_by_name(coder, library, rows):
    columns = {name: values[:rows] for name, values in reversed(COLUMNS.items())}
    frame = frame_of(library, extra=[[1]] * rows, **columns)
    series = {name: frame[name] for name in columns}
    array = np.array([values[:rows] for values in COLUMNS.values()], object).T
    for x in (frame, series, columns | {"extra": 1}, rows_of(columns), array):
        assert_array_equal(coder.transform(x), EXPECTED[:rows])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"area": 1, "town": "Rye", "zone": 3, "extra": [1]}, [1, 1, 0]),
        ({"area": "1.5", "town": " RYE", "zone": "7.0"}, [1.5, 1, 1]),
        ({"area": "n/a", "town": NAN, "zone": np.int8(7)}, [NAN, 2, 1]),
        ({"area": None, "town": "", "zone": 7.0}, [NAN, 2, 1]),
    ],
)
def test_one_row(coder, pd, row, expected):
    for x in (row, row, OrderedDict(row), [row], pd.Series(row)):
        assert_array_equal(coder.transform(x), [expected])
    assert_array_equal(pickle.loads(pickle.dumps(coder)).transform(row), [expected])


@pytest.mark.parametrize("rows", [1, 2, ROWS])
def test_new_values_and_new_gaps_give_one_warning(rows):
    coder = Coder.fit({"area": [1, 2], "town": ["Ayr", "Rye"]})[1]
    message = f"'town' holds 'Ely' in {rows} row.*'area' holds a gap in {rows} row"
    with pytest.warns(UserWarning, match=message) as caught:
        assert_array_equal(
            coder.transform([{"area": NAN, "town": "Ely"}] * rows), [[NAN, -1]] * rows
        )
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"area": "1_2"}, "'area' held numbers in fit, but now holds '1_2'"),
        ({"area": -math.inf}, "'area' holds infinity"),
        ({"area": 10**400}, "'area' holds infinity"),
        ({"area": [1]}, "'area' holds values that are neither"),
        ({"town": {"a": 1}}, "'town' holds values that are neither"),
        ({"area": [1], "town": ["Rye"] * 2, "zone": [3]}, "'town' has 2 rows"),
    ],
)
def test_a_bad_row_is_named(coder, change, message):
    with pytest.raises(ValueError, match=message):
        coder.transform({"area": 1, "town": "Rye", "zone": 3} | change)


def test_a_missing_key_is_an_error_unless_other_rows_have_it(coder):
    with pytest.raises(ValueError, match="lacks columns that it had in fit: 'area'"):
        coder.transform(row := {"town": "Rye", "zone": 3})
    assert_array_equal(coder.transform([row, row | {"area": 2}])[:, 0], [NAN, 2])


@pytest.mark.parametrize("declared", [["zonk"], [3], [True], [0.5]], ids=str)
def test_unknown_categorical_features_are_named(declared):
    with pytest.raises(ValueError, match="categorical_features has"):
        Coder.fit(COLUMNS, declared)


def test_identifiers_and_free_text_are_left_out_but_many_categories_are_not():
    useless = {
        "user_id": list(range(ROWS)),
        "ticket": [f"t{row}" for row in range(ROWS)],
        "remark": [f"it came by the post on day number {row % 150}" for row in range(ROWS)],
    }
    shops = [f"s{row % 250}" for row in range(ROWS)]
    with pytest.warns(UserWarning, match="left out: 'user_id' .*'ticket' .*'remark' .* free text"):
        _, coder = Coder.fit(useless | {"shop": shops})
    assert (coder.places.tolist(), coder.sizes) == ([3], [250])
    assert coder.transform({"shop": "s0"}).tolist() == [[0]]
    assert Coder.fit(useless, list(useless))[1].sizes == [ROWS, ROWS, 150]
    with pytest.raises(ValueError, match="no column to learn from"):
        Coder.fit(useless)


@pytest.mark.parametrize("kind", [int, float, str])
def test_a_row_number_is_known_by_its_name(kind):
    numbers = list(map(kind, range(ROWS)))
    with pytest.warns(UserWarning, match="'index' .*'RowNumber' .*'PID' .*'Id' looks like an id"):
        _, coder = Coder.fit(dict.fromkeys(["index", "RowNumber", "PID", "Id", "paid"], numbers))
    assert coder.places.tolist() == [4]


@pytest.mark.parametrize(
    ("write", "value"),
    [
        (lambda m: f"{m:%Y-%m}", lambda m: dt.date(m.year, m.month, 1)),
        (lambda m: f"{m:%H:%M}", lambda m: m.time()),
        (lambda m: f"{m:%a, %d %b %Y %H:%M:%S} GMT", lambda m: m.replace(tzinfo=dt.UTC)),
        (
            lambda m: str(m - MOMENTS[-1] - dt.timedelta(1)),
            lambda m: m - MOMENTS[-1] - dt.timedelta(1),
        ),
    ],
    ids=["month", "minute", "weekday", "duration"],
)
def test_rarer_forms_of_text_are_times_too(write, value):
    texts, values = (Coder.fit({"at": list(map(f, MOMENTS))})[0] for f in (write, value))
    assert_array_equal(texts, values)


@pytest.mark.parametrize("form", ["${:,}", "{:_},5"])
def test_many_formatted_numbers_are_no_identifiers(form):
    with pytest.raises(ValueError, match="'price' holds numbers written as"):
        Coder.fit({"price": [form.format(1000 + n).replace("_", " ") for n in range(6000)]})


def test_the_calendar_agrees_with_pythons():
    days = np.arange(-150_000, 150_000, 7.0)
    dates = [dt.date(1970, 1, 1) + dt.timedelta(day) for day in days]
    year, month, day = np.array([date.timetuple()[:3] for date in dates]).T
    assert_array_equal(calendar.month_and_day(days, np), [month, day])
    assert_array_equal(calendar.days_since_1970(year, month, day, np), days)


def circle(angle):
    return [round(2**20 * function(angle)) / 2**20 for function in (math.sin, math.cos)]


def parts_of(moment):
    days, hours = (moment - dt.datetime(1970, 1, 1)).days, moment.hour + moment.minute / 60
    year, day = math.tau * days / 365.2425, math.tau * hours / 24
    yearly = [31 * moment.month - 31 + moment.day, *circle(year)]
    daily = [hours, *circle(day)]
    return [days + hours / 24, *yearly, moment.day, moment.weekday(), *daily]


FORMATS = [None, "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p"]


@pytest.mark.parametrize("form", [*FORMATS, "%d.%m.%Y %H:%M", "%b %d, %Y %H:%M", "%Y/%m/%d %H:%M"])
def test_dates_in_any_form_give_their_age_and_cycles(library, form):
    values = [moment.strftime(form) if form else moment for moment in MOMENTS]
    expected = [[NAN] * 9, *map(parts_of, MOMENTS)]
    matrix, coder = Coder.fit(frame := frame_of(library, at=[None, *values]))
    assert_allclose(matrix, expected, atol=1e-9)
    assert_array_equal(coder.transform(frame), matrix)
    for value in (values[1], MOMENTS[1], MOMENTS[1].isoformat(), np.datetime64(MOMENTS[1], "ns")):
        assert_allclose(coder.transform({"at": value}), matrix[2:3], atol=1e-12)
    assert np.isnan(coder.transform([{"at": ""}, {"at": NAN}, {"at": np.datetime64("NaT")}])).all()


def test_an_instant_is_the_same_in_any_zone(library):
    local = [m.replace(tzinfo=dt.UTC).astimezone(ZoneInfo("Europe/Paris")) for m in MOMENTS]
    expected = [parts_of(moment + dt.timedelta(hours=2)) for moment in MOMENTS]
    for values in (local, list(map(str, local))):
        matrix, coder = Coder.fit(frame_of(library, at=values))
        assert_allclose(matrix, expected, atol=1e-9)
    elsewhere = [moment.astimezone(ZoneInfo("Asia/Tokyo")) for moment in local]
    assert_array_equal(coder.transform(frame_of(library, at=elsewhere)), matrix)
    assert_allclose(coder.transform({"at": f"{MOMENTS[0].isoformat()}Z"}), matrix[:1], atol=1e-12)
    with pytest.raises(ValueError, match="'at' held dates with a time zone in fit, but now"):
        coder.transform({"at": MOMENTS[0]})


def test_short_spans_times_of_day_and_durations(library):
    days = [dt.date(2024, 1, 1 + row % 20) for row in range(ROWS)]
    waits, clock = [dt.timedelta(hours=36)] * ROWS, [dt.time(6)] * ROWS
    matrix, coder = Coder.fit(frame_of(library, day=days, wait=waits, at=clock))
    assert_allclose(matrix[2], [19725, 2, 1.5, 6, 1, 0], atol=1e-12)
    row = {"day": "2024-01-03", "wait": np.timedelta64(36, "h"), "at": "6:00"}
    assert_allclose(coder.transform(row), matrix[2:3], atol=1e-12)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/02/2024"], "'01/02/2024', whose day, month and year cannot be told"),
        (["13/02/24", "14/02/24"], "cannot be told"),
        (["2024-02-28", "2024-02-30"], "'2024-02-30' is not surely"),
        (["2024-02-28 10:00", "2024-02-28 10:00Z"], "mixes dates with a time zone and"),
    ],
)
def test_doubtful_dates_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        Coder.fit({"at": values})


@pytest.mark.filterwarnings("error")
def test_thousands_of_categories_need_no_warning():
    _, coder = Coder.fit({"shop": [f"s{row % 1500}" for row in range(2000)]})
    assert coder.sizes == [1500]
