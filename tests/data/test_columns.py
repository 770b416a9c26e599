"""A network that was fitted on a table matches later tables' columns by name."""

import pickle

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import assert_same_weights, fit, mlp, regression

X, Y = regression()
INPUTS, TARGETS = dict(zip("abcd", X.T, strict=True)), {"u": Y[:, 0], "v": Y[:, 1]}
libraries = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


def backwards(columns):
    return dict(reversed(columns.items()))


@pytest.fixture
def net():
    net = mlp()
    fit(net, pd.DataFrame(INPUTS), pd.DataFrame(TARGETS))
    return net


@libraries
def test_any_order_gives_the_same_results(net, table):
    x, y, twin = table(backwards(INPUTS)), table(backwards(TARGETS)), mlp()
    fit(twin, X, Y)
    assert_array_equal(net.predict(x), twin.predict(X))
    assert_array_equal(net.predict(iter([x])), twin.predict(X))
    for metric in ("loss", "r2"):
        assert net.evaluate(x, y, metric=metric) == twin.evaluate(X, Y, metric=metric)
    assert fit(net, x, y, validation=(x, y)).curves == fit(twin, X, Y, validation=(X, Y)).curves


@libraries
def test_a_streams_first_table_sets_the_order(table):
    net, twin = mlp(), mlp()
    fit(net, [(table(INPUTS), Y), (table(backwards(INPUTS)), Y)])
    fit(twin, [(X, Y), (X, Y)])
    assert_same_weights(net, twin)
    assert net.columns.x == list("abcd")


@libraries
def test_other_columns_are_named(net, table):
    columns = dict(zip("abxd", X.T, strict=True))
    with pytest.raises(ValueError, match=r"lacks \['c'\] and also has \['x'\]"):
        net.predict(table(columns))
    net.columns.x = None
    assert_array_equal(net.predict(table(columns)), net.predict(X))


def test_a_table_with_no_names_goes_by_position(net):
    assert_array_equal(net.predict(pd.DataFrame(X)), net.predict(X))
    unnamed = mlp()
    fit(unnamed, pd.DataFrame(X), Y)
    assert_array_equal(unnamed.predict(pd.DataFrame(INPUTS)), unnamed.predict(X))
    assert_array_equal(unnamed.predict(pd.DataFrame(X)[[3, 1, 2, 0]]), unnamed.predict(X))


def test_a_refused_fit_learns_no_names():
    net = mlp()
    with pytest.raises(ValueError, match="y has"):
        fit(net, pd.DataFrame(INPUTS), Y[:3])
    assert net.columns.x is None


def test_the_names_are_stored(net, tmp_path):
    net.save(tmp_path / "net", training_state=False)
    for twin in (xpnn.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        assert_array_equal(twin.predict(pd.DataFrame(backwards(INPUTS))), twin.predict(X))
