import pytest

from xpnn.bench.interfaces.image_cases import MODELS, _training


@pytest.mark.parametrize("name", MODELS)
def test_both_sides_train_the_same_network(name, torch):
    model = MODELS[name]
    if name not in ("augmented", "causal"):
        model = model._replace(sample=(3, 8, 8))
    jobs = [
        _training(is_peer, None, model, batch=1 + (name == "mobile")) for is_peer in (False, True)
    ]
    for job in jobs:
        job.call()
    tolerance = 0.05 if name == "augmented" else 1e-3  # each side draws its own crops
    assert jobs[0].score() == pytest.approx(jobs[1].score(), tolerance)
