import pytest

from xpnn import GRU, LSTM
from xpnn.bench.interfaces import attention_cases
from xpnn.bench.interfaces.sequence_cases import MODELS, _training, _writing


def scores(prepare, **options):
    jobs = [prepare(is_peer, None, **options) for is_peer in (False, True)]
    for job in jobs:
        job.call()
    return [job.score() for job in jobs]


def score_in_jax(model):
    job = _training(True, None, model, library="jax")
    job.call()
    return job.score()


@pytest.mark.parametrize("name", ["one-length", "gru-both-ways", "padded"])
def test_all_sides_train_the_same_network(name, torch, optional, elsewhere):
    model = MODELS[name]._replace(lengths=[5, 3, 5], size=8)
    ours, theirs = scores(_training, model=model)
    assert ours == pytest.approx(theirs, 1e-5)
    if model.bidirectional:  # which between them have both cells, and padding
        optional("optax")
        assert ours == pytest.approx(elsewhere(score_in_jax, model), 1e-5)


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_both_sides_write_the_same_text(kind, torch):
    ours, theirs = scores(_writing, kind=kind, count=10)
    assert ours == theirs


@pytest.mark.parametrize(("context", "trains"), [(0, False), (0, True), (6, True)])
def test_both_sides_attend_alike(context, trains, torch):
    settings = {"count": 2, "lengths": [5, 4, 5], "context": context, "trains": trains}
    ours, theirs = scores(attention_cases._job, **settings)
    assert ours == pytest.approx(theirs, 1e-5)
