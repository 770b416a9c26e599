import json
import warnings

import pytest
from sklearn.exceptions import ConvergenceWarning

from xpnn.bench.__main__ import main
from xpnn.bench.interfaces import data, mlp_cases
from xpnn.bench.interfaces.table import CASES


def test_a_case_is_timed_on_both_sides(capsys):
    assert main(["--interfaces", "fit-iris-float64", "--rounds", "2", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    ours, theirs = case["sides"]["xpnn"], case["sides"]["peer"]
    assert len(ours["round_seconds"]) == len(theirs["round_seconds"]) == 2
    assert case["ratio"] == theirs["seconds"] / ours["seconds"]
    assert min(ours["score"], theirs["score"]) > 0.9


def test_a_case_with_no_data_is_skipped_and_one_with_bad_data_fails(capsys, tmp_path):
    (tmp_path / "california_housing.csv").write_text("not,a\ntable")
    assert (
        main(["--interfaces", "predict-one-mnist", "predict-one-h*", "--data", str(tmp_path)]) == 1
    )
    *_, skipped, failed = capsys.readouterr().out.splitlines()
    assert "skipped: the data folder has no mnist" in skipped
    assert "failed: ValueError" in failed


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--interfaces", "fit-everything"])
    assert "no case matches 'fit-everything'" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_both_sides_run_every_epoch_with_the_same_settings():
    split = data.iris(None)
    ours, theirs = (mlp_cases._estimator(is_peer, split, 300) for is_peer in (False, True))
    assert type(theirs).__module__.startswith("sklearn")
    assert theirs.get_params().items() <= ours.get_params().items()
    assert ours.fit(split.x, split.y).n_iter_ == theirs.fit(split.x, split.y).n_iter_ == 300


@pytest.mark.parametrize("name", ["predict-one-frame", "partial-fit-housing", "lbfgs-housing"])
def test_both_sides_learn_about_as_much(name, data_folder, optional):
    optional("pandas")
    scores = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for is_peer in (False, True):
            job = CASES[name].prepare(is_peer, data_folder)
            for _ in range(job.repeats):
                job.call()
            scores.append(job.score())
    assert scores[0] > scores[1] - 0.05 > 0
