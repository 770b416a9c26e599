"""Ranks, in real processes, against one process that takes the same global batches."""

import pickle
from itertools import zip_longest

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.distributed import cases
from tests.distributed.cases import X, Y, dense, train
from xpnn import SGD, Dropout, Network


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def ranks(request, mpiexec, tmp_path_factory):
    """Each rank's results, by case."""
    folder = tmp_path_factory.mktemp("ranks")
    code = "import sys; from tests.distributed.cases import main; main(sys.argv[1])"
    mpiexec(request.param, code, folder)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(request.param)]


def assert_matches(result, expected):
    assert result.keys() == expected.keys()
    for name, values in expected.items():
        assert np.shape(result[name]) == np.shape(values)
        assert_allclose(result[name], values, rtol=0, atol=1e-5, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("case", cases.ALIKE)
def test_they_match_one_process(ranks, case):
    assert_matches(ranks[0][case.__name__], case(Network))


def test_every_rank_has_the_same_bits(ranks):
    for other in ranks[1:]:
        for case, result in ranks[0].items():
            for name, values in result.items():
                assert_array_equal(other[case][name], values, err_msg=f"{case}: {name}")


def test_unequal_shards_count_by_their_rows(ranks):
    options = {"optimizer": SGD(0.1), "validation": (X, -Y), "metrics": ["r2"]}
    assert_matches(ranks[0]["shards"], train(dense(Network), batch_size=49, **options))


def test_targets_that_one_shard_leaves_out_are_counted_by_all(ranks):
    alone = train(cases.classifier(Network), X, cases.FEW_OUT, batch_size=49, optimizer=SGD(0.1))
    assert_matches(ranks[0]["one shard leaves out"], alone)


def test_an_epoch_takes_each_row_of_each_shard_once(ranks):
    """Its rate is too small to move the weights."""
    assert_allclose(ranks[0]["shuffled shards"]["loss"], dense(Network).evaluate(X, Y), atol=1e-5)


def test_a_rank_whose_stream_has_run_out_counts_for_nothing(ranks):
    each = [cases.shard_batches(rank, len(ranks)) for rank in range(len(ranks))]
    steps = [np.concatenate(parts) for parts in zip_longest(*each, fillvalue=np.arange(0))]
    expected = train(dense(Network), [(X[rows], Y[rows]) for rows in steps], None)
    assert_matches(ranks[0]["sharded streams"], expected)


def test_all_take_the_first_ranks_weights_and_seed(ranks):
    assert_matches(ranks[0]["seeds"], train(dense(Network, Dropout(0.3)), validation=0.2))


def test_all_stop_if_one_ranks_callback_says_so(ranks):
    assert_matches(ranks[0]["one stops"], train(dense(Network), epochs=1))


def test_batch_norm_uses_each_ranks_rows_and_averages_what_it_keeps(ranks):
    """One step of SGD is linear in the gradient, so the ranks' separate steps can be averaged."""
    expected = 0
    for rows in np.array_split(np.arange(49), len(ranks)):
        alone = train(cases.with_batch_norm(Network), X[rows], Y[rows], 1, 49, optimizer=SGD(0.1))
        expected += alone["weights"] * len(rows) / 49
    assert_allclose(ranks[0]["batch norm"]["weights"], expected, rtol=0, atol=1e-5)
