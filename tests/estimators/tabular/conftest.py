import pytest

from xpnn.estimators.tabular.recipes import EFFORTS, QUICK, Effort, Plan


@pytest.fixture
def brief(monkeypatch):
    """The name of an effort with one member, since tracing is most of a small fit."""
    monkeypatch.setitem(EFFORTS, "brief", Effort((QUICK,), 1, Plan(300, 12)))
    return "brief"


@pytest.fixture(scope="session")
def pd(optional):
    return optional("pandas")
