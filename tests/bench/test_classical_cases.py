import pytest

from xpnn.bench.interfaces.table import CASES


@pytest.mark.parametrize(
    "name", ["linear-iris", "descent-housing", "hebb-digits", "oja-digits", "som-digits"]
)
def test_both_sides_do_the_same_work(name, data_folder, optional):
    optional("minisom")
    ours, theirs = (CASES[name].prepare(is_peer, data_folder) for is_peer in (False, True))
    ours.call(), theirs.call()
    assert ours.score() == pytest.approx(theirs.score(), rel=1e-9)
    assert ours.score() > 0.1
