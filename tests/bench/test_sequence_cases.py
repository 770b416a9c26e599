import pytest

from xpnn import GRU, LSTM
from xpnn.bench.interfaces.sequence_cases import MODELS, _training, _writing


def scores(prepare, **options):
    jobs = [prepare(is_peer, None, **options) for is_peer in (False, True)]
    for job in jobs:
        job.call()
    return [job.score() for job in jobs]


@pytest.mark.parametrize("name", ["one-length", "gru-both-ways", "padded"])
def test_both_sides_train_the_same_network(name, torch):
    ours, theirs = scores(_training, model=MODELS[name]._replace(lengths=[5, 3, 5], size=8))
    assert ours == pytest.approx(theirs, 1e-5)


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_both_sides_write_the_same_text(kind, torch):
    ours, theirs = scores(_writing, kind=kind, count=10)
    assert ours == theirs
