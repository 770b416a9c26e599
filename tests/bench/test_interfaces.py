import json
import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from xpnn.bench.__main__ import main
from xpnn.bench.interfaces import data, mlp_cases
from xpnn.bench.interfaces.__main__ import format_outcome
from xpnn.bench.interfaces.case import Case, Rival
from xpnn.bench.interfaces.duel import Duels, Outcome, Side
from xpnn.bench.interfaces.input_cases import _shuffled_by_blocks
from xpnn.bench.interfaces.table import CASES
from xpnn.data.mapped import BLOCK_BYTES, WINDOW_BLOCKS


def test_cases_are_timed_or_skipped_for_want_of_data_or_fail_on_bad_data(capsys, tmp_path):
    (tmp_path / "california_housing.csv").write_text("not,a\ntable")
    line = "--interfaces fit-iris-float64 predict-one-mnist predict-one-h* --rounds 2 --json --data"
    assert main([*line.split(), str(tmp_path)]) == 1
    case, skipped, failed = json.loads(capsys.readouterr().out)["cases"]
    ours, theirs = case["sides"]["xpnn"], case["sides"]["peer"]
    assert len(ours["round_seconds"]) == len(theirs["round_seconds"]) == 2
    assert case["ratio"] == theirs["seconds"] / ours["seconds"]
    assert min(ours["score"], theirs["score"]) > 0.9
    assert "skipped: the data folder has no mnist" in format_outcome(Outcome(**skipped))
    assert "failed: ValueError" in format_outcome(Outcome(**failed))


def test_the_fastest_rival_counts_and_one_left_out_is_named(monkeypatch):
    times = {"slow": 6.0, "fast": 3.0, "fastest": 1.0}

    def take_turns(self, case, rivals):
        return [Side(time, [time], 1.0) for time in (2.0, *(times[one.name] for one in rivals))]

    monkeypatch.setattr(Duels, "_take_turns", take_turns)
    case = Case("race", "a call", tuple(Rival(name, "numpy") for name in times), print)
    line = " ".join(format_outcome(Duels(1, None, ["fastest"]).run(case)).split())
    assert line == "race 2.00 s fast 3.00 s 1.50x 1.000 1.000 a call (without fastest)"


def test_the_peer_takes_a_map_by_windows_of_blocks_as_xpnn_does():
    rows, per_block = 4 * 2 * WINDOW_BLOCKS - 1, 4
    order = _shuffled_by_blocks(rows, BLOCK_BYTES // per_block, np.random.default_rng(0))
    assert sorted(order) == list(range(rows))
    blocks = order[: rows // 2] // per_block
    assert len(set(blocks)) <= WINDOW_BLOCKS + 1
    assert blocks.max() > 1.9 * WINDOW_BLOCKS
    assert np.mean(np.diff(blocks) == 0) < 0.01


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
