import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from xpnn.backend.arena import Workspace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# Tests run side by side, and a peer's idle threads would spin on the other one's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["MPLBACKEND"] = "agg"  # read when Matplotlib is imported; no test may open a window


def pytest_configure(config):
    """Only `pytest -m gpu` sees a GPU, so that elsewhere "auto" is the CPU on every machine."""
    if "not gpu" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def arenas_start_as_nan():
    """Plans share their working memory, so none may count on finding zeros there."""
    take = Workspace.__call__

    def spoilt(workspace, size):
        arena = take(workspace, size)
        arena.fill(255)
        return arena

    with mock.patch.object(Workspace, "__call__", spoilt):
        yield


def unavailable(reason):
    """Skip, except where XPNN_REQUIRE_ALL says that nothing may be missing."""
    (pytest.fail if os.environ.get("XPNN_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def optional():
    """Imports an optional package by name."""

    def load(name):
        try:
            return importlib.import_module(name)
        except ImportError:
            unavailable(f"{name} is not installed")

    return load


@pytest.fixture(scope="session")
def torch(optional):
    return optional("torch")


@pytest.fixture(scope="session")
def data_folder():
    if "XPNN_DATA" not in os.environ:
        unavailable("XPNN_DATA does not name a data folder")
    return Path(os.environ["XPNN_DATA"])
