import json

import pytest

from xpnn.bench.distributed.__main__ import costs, main, report
from xpnn.bench.interfaces.table import CASES


def test_all_three_train_the_same_problem(torch, optional, capfd):
    optional("mpi4py")
    assert main(["tabular", "--rounds", "1", "--data", "", "--json"]) == 0
    (result,) = json.loads(capfd.readouterr().out)
    losses = result["losses"]
    assert losses["ranks"] == pytest.approx(losses["one"], rel=0.2)
    assert max(losses["one"], losses["torch"]) < 0.005  # from about 0.5
    assert min(result["seconds"].values()) > 0
    assert report([result], 2).count("tabular") == 3


def test_the_model_recovers_known_costs():
    seconds = {"one": 7 + 2 * 100, "share": 7 + 2 * 25, "reduce": 30}
    expected = {"fixed": 7, "row": 2, "reduce": 30, "predicted": 87, "pays_from": 20}
    assert costs({"seconds": seconds, "batch_size": 100}, 4) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["input-loader", "input-vision"])
@pytest.mark.parametrize("is_peer", [False, True])
def test_both_sides_of_an_input_case_learn(optional, data_folder, name, is_peer):
    optional("torchvision")
    job = CASES[name].prepare(is_peer, data_folder)
    job.call()
    assert job.score() > 0.85
