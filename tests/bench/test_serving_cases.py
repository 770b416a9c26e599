import pytest

from xpnn.bench.interfaces.table import CASES


@pytest.mark.parametrize("is_peer", [False, True])
@pytest.mark.parametrize(
    "name", ["serve-row-8", "save-small", "save-synced-small", "load-small", "start-cold"]
)
def test_both_sides_give_the_right_answer(name, is_peer, optional):
    optional(CASES[name].peer)
    job = CASES[name].prepare(is_peer, None)
    job.call()
    assert job.score() == pytest.approx(1, abs=1e-5)
