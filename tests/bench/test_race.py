import multiprocessing
import os
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from xpnn.bench.contenders import Contender
from xpnn.bench.environment import enter
from xpnn.bench.problem import make_problem, training_loss
from xpnn.bench.race import race
from xpnn.bench.worker import Workers
from xpnn.bench.workloads import Workload

PROBLEM = make_problem(Workload("small", (3, 2), batch_size=2, epochs_per_round=7))

MOCK = """
import os, time
from xpnn.bench.contenders.trainer import Trainer

class Mock(Trainer):
    def __init__(self, problem, delay):
        super().__init__(problem)
        self.delay = delay
        self.notes = [os.getpid(), os.getenv("OPENBLAS_CORETYPE"), os.getenv("MOCK_NAME")]

    def compile(self):
        print("compiles", flush=True)

    def train(self, epochs):
        time.sleep(self.delay)
        if epochs == self.problem.workload.epochs_per_round:
            {in_a_round}

    def parameters(self):
        return self.problem.initial_parameters

def variants(problem, device):
    return dict(slow=Mock(problem, 0.05), quick=Mock(problem, 0))
"""


@pytest.fixture
def mock_contender(tmp_path, monkeypatch):
    def make(name, in_a_round="pass"):
        (tmp_path / f"mock_{name}.py").write_text(MOCK.format(in_a_round=in_a_round))
        return Contender(name, f"mock_{name}", environment={"MOCK_NAME": name})

    monkeypatch.syspath_prepend(tmp_path)
    return make


def test_contenders_alternate_in_clean_processes_of_their_own(mock_contender, monkeypatch, capfd):
    others = set(multiprocessing.active_children())  # which other tests' fixtures keep
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    contenders = [mock_contender(name, f"print('turn of {name}', flush=True)") for name in "ab"]

    a, b = race(PROBLEM, contenders, rounds=3)

    output = capfd.readouterr()
    assert [line[-1] for line in output.err.splitlines() if "turn of" in line] == list("ababab")
    assert output.out == ""
    assert len({a.notes[0], b.notes[0], os.getpid()}) == 3
    assert a.notes[1:] == [None, "a"]
    assert os.environ["OPENBLAS_CORETYPE"] == "Haswell"
    assert (a.variant, len(a.step_seconds)) == ("quick", 3)
    assert a.loss == pytest.approx(training_loss(PROBLEM, PROBLEM.initial_parameters))
    assert set(multiprocessing.active_children()) <= others


def test_processes_are_kept_between_races_and_replaced_if_they_die(mock_contender, capfd):
    others = set(multiprocessing.active_children())
    contenders = [mock_contender("lives"), mock_contender("crashes", "os._exit(7)")]
    with closing(Workers()) as workers:
        untimed = race(PROBLEM, contenders, 0, workers)
        assert [(one.error, one.step_seconds) for one in untimed] == [(None, [])] * 2
        assert capfd.readouterr().err.count("compiles") == 4
        first, second = (race(PROBLEM, contenders, 1, workers) for _ in range(2))
    assert first[0].notes[0] == second[0].notes[0]
    assert first[1].notes[0] != second[1].notes[0]
    assert set(multiprocessing.active_children()) <= others


def test_jax_has_a_compile_cache_for_each_size_of_pool(tmp_path):
    folders = set()
    for threads in "12":
        with mock.patch.dict(os.environ, {"NUMBA_CACHE_DIR": str(tmp_path)}, clear=True):
            enter({"PJRT_NPROC": threads})
            folders.add(os.environ["JAX_COMPILATION_CACHE_DIR"])
    assert [folder.startswith(str(tmp_path)) for folder in folders] == [True, True]


def test_a_plain_contender_sits_out_what_it_cannot_express(mock_contender):
    problem = make_problem(replace(PROBLEM.workload, activation="gelu"))
    assert race(problem, [replace(mock_contender("plain"), is_plain=True)], rounds=1) == []


def test_a_contenders_own_precision_overrides_the_workloads(mock_contender):
    pinned = mock_contender("pinned", "raise ValueError(self.problem.workload.precision)")
    problem = make_problem(replace(PROBLEM.workload, precision="bfloat16"))
    results = race(problem, [replace(pinned, precision="full"), pinned], rounds=1)
    assert [result.error for result in results] == ["ValueError: full", "ValueError: bfloat16"]


def test_failures_do_not_stop_the_others(mock_contender):
    contenders = [
        mock_contender("raises", "raise MemoryError('no room')"),
        mock_contender("dies", "os._exit(7)"),
        Contender("absent", "mock_absent"),
        mock_contender("works"),
    ]
    raises, dies, absent, works = race(PROBLEM, contenders, rounds=2)
    assert raises.error == "MemoryError: no room"
    assert dies.error == "its process died with code 7"
    assert absent.error.startswith("ModuleNotFoundError")
    assert (works.error, len(works.step_seconds)) == (None, 2)
