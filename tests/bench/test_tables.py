import json

import numpy as np
import pytest

from xpnn.bench.__main__ import main


@pytest.fixture
def folder(optional, tmp_path):
    x = np.random.default_rng(0).normal(size=200)
    frame = optional("pandas").DataFrame({"x": x, "word": ["a", "b", None, "a"] * 50, "y": x > 0})
    frame.to_csv(tmp_path / "signs.csv", index=False)
    frame.drop(columns="word").assign(y=3 * x).to_csv(tmp_path / "line.csv.gz", index=False)
    return tmp_path


def test_the_figures_of_a_folder(folder, capsys):
    peers = pytest.importorskip("xpnn.bench.tables.contenders").PEERS
    peers = ["lightgbm"] * peers["lightgbm"].is_installed
    words = ["--efforts", "fast", "--splits", "1", "--json", str(folder / "out"), "--peers", *peers]
    assert main(["--tables", str(folder), *words]) == 0
    assert "signs: 200 rows, 2 columns, 1 categorical; 2 classes" in capsys.readouterr().out
    line, signs = json.loads((folder / "out").read_text())["tables"]
    assert (line["is_numeric"], signs["is_numeric"]) == (True, False)
    assert line["scores"]["xpnn-fast"]["absolute_error"] < line["scores"]["xpnn-fast"]["loss"] < 0.6
    assert signs["scores"]["xpnn-fast"]["auc"] > 0.95


def test_shares_are_geometric_means_with_numeric_tables_apart():
    from xpnn.bench.tables.report import Result, summarise

    peer = {"loss": 2, "seconds": 10, "auc": 0.8}
    results = [
        Result("a", True, {"peer": peer, "own": {"loss": 1, "seconds": 40, "auc": 0.9}}),
        Result("b", False, {"peer": peer, "own": {"loss": 16, "seconds": 2.5, "auc": 0.9}}),
    ]
    expected = {"loss": 2, "worst_loss": 8, "wins": 1, "auc_shortfall": 0.5, "seconds": 1}
    expected |= {"seconds_if_numeric": 4, "seconds_if_mixed": 0.25}
    assert summarise(results, "own", "peer") == pytest.approx(expected)


def test_a_misspelt_table_is_refused(folder, capsys):
    with pytest.raises(SystemExit):
        main(["--tables", str(folder), "--only", "sign"])
    assert "no table sign, only line, signs" in capsys.readouterr().err
