"""The pieces, each against a plain way to the same numbers."""

import numpy as np
import pytest

from xpnn import Network
from xpnn.estimators.tabular.cells import Scaling
from xpnn.estimators.tabular.features import Features, knots_of
from xpnn.estimators.tabular.folds import deal
from xpnn.estimators.tabular.intervals import multiple
from xpnn.estimators.tabular.recipes import EFFORTS
from xpnn.estimators.tabular.statistics import Statistics


def test_folds_keep_groups_whole_and_classes_even():
    random = np.random.default_rng(0)
    labels, groups = np.arange(600) % 10 == 0, random.integers(0, 40, 600)
    assert np.bincount(deal(labels, None, 5, random)[labels]).tolist() == [12] * 5
    folds = deal(labels, groups, 5, random)
    assert len(set(zip(groups, folds, strict=True))) == 40
    assert np.bincount(folds).min() > 90


def test_a_common_value_takes_one_knot_and_leaves_the_rest_to_the_others():
    knots = knots_of(np.append(np.zeros(9000), np.arange(1.0, 1001)), 21)
    assert (len(knots), knots[0], knots[-1]) == (21, 0, 1000)
    assert np.diff(knots).max() < 80


def test_a_small_change_in_a_large_number_survives_float32():
    matrix = np.column_stack([1.7e18 + 1024.0 * np.arange(5), [-1e308, 0, np.nan, 1, 1e308]])
    cells = Scaling.fit(matrix, 2).cells(matrix)
    assert cells[:, 0].tolist() == [-1, -0.5, 0, 0.5, 1]
    assert np.isfinite(cells).all()


def test_positions_interpolate_between_knots():
    cells = np.random.default_rng(0).lognormal(size=(300, 2)).astype(np.float32)
    features = Features.fit(cells[:200], [])
    found = Network([features]).predict(cells)
    for column, knots in enumerate(features.knots):
        expected = np.interp(cells[:, column], knots, np.arange(len(knots)))
        np.testing.assert_allclose(found[:, column], expected, atol=1e-4)


def test_statistics_are_those_of_the_matching_rows_and_never_of_a_row_itself():
    random = np.random.default_rng(0)
    cells = random.integers(0, [60, 9], (500, 2)).astype(np.float32)
    targets, weights, folds = random.normal(size=(500, 1)), random.random(500), np.arange(500) % 5
    layer, held_out = Statistics.fit(cells, [61, 9], targets, weights, folds)

    def expected(row, is_counted):
        for is_same in (cells[:, 0] == row[0], (cells == row).all(axis=1)):
            own = weights * is_same * is_counted
            yield from (np.log1p(own.sum()) / 3, own @ targets[:, 0] / (own.sum() + 2))

    new = np.array([(a, b) for a in range(-1, 61) for b in range(-1, 9)], np.float32)
    served = [list(expected(row, True)) for row in new]
    np.testing.assert_allclose(Network([layer]).predict(new), served, atol=1e-6)
    trained = [list(expected(row, folds != fold)) for row, fold in zip(cells, folds, strict=True)]
    np.testing.assert_allclose(held_out, trained, atol=1e-6)


def test_the_conformal_multiple_allows_for_a_new_row():
    assert multiple(np.arange(1.0, 20), 0.9) == 18
    with pytest.raises(ValueError, match=r"such as 0\.9, not 90"):
        multiple(np.arange(1.0, 20), 90)


@pytest.mark.parametrize("effort", EFFORTS.values(), ids=EFFORTS)
def test_the_epochs_never_grow_with_a_large_table(effort):
    epochs = [effort.plan.batching(rows)[1] for rows in (10**4, 10**5, 10**6, 10**7)]
    assert epochs == sorted(epochs, reverse=True)
