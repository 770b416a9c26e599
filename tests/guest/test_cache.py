"""The kernel cache where it is shared, foreign, old or out of reach."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, run_python
from xpnn_kernels import cache

# Few kernels, since each process may have to compile them all.
PREDICT = """
import numpy as np, xpnn

layer = xpnn.ActivationLayer("relu")
assert xpnn.Network([layer]).predict(np.array([[-1.0, 2.0]])).tolist() == [[0, 2]]
"""


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A cache that three processes filled at once."""
    folder = tmp_path_factory.mktemp("kernels")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_python(PREDICT, NUMBA_CACHE_DIR=folder), range(3)))
    return folder


@pytest.fixture
def install(tmp_path):
    """A copy of both packages."""
    for package in (ROOT / "xpnn", ROOT / "kernels" / "xpnn_kernels"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, tmp_path / "site" / package.name, ignore=ignored)
    return tmp_path / "site"


def test_processes_that_fill_it_at_once_leave_it_whole(crowded):
    assert {path.suffix for path in files(crowded)} == {".o"}
    assert not run_python(PREDICT, NUMBA_CACHE_DIR=crowded).stderr


@pytest.mark.parametrize("other", ["version", "processor"])
def test_kernels_made_for_another_are_not_even_found(crowded, install, other):
    code = f"""
        import sys
        sys.path.insert(0, {str(install)!r})
        from xpnn_kernels.cpu.library import is_cached

        print(is_cached("replay", "lead"))
    """
    assert run_python(code, NUMBA_CACHE_DIR=crowded).stdout == "True\n"
    changes = {"NUMBA_CPU_NAME": "generic"} if other == "processor" else {}
    if other == "version":
        with (install / "xpnn_kernels" / "cpu" / "machine.py").open("a") as callee:
            callee.write("# edited\n")
    assert run_python(code, NUMBA_CACHE_DIR=crowded, **changes).stdout == "False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it drops privileges as Linux does")
@pytest.mark.parametrize("home", ["read-only", "unknown"])
def test_a_user_who_can_write_nowhere_but_the_working_folder(install, tmp_path, home):
    (work := tmp_path / "work").mkdir()
    work.chmod(0o777)
    environment = {"PYTHONPATH": str(install), "PATH": os.environ["PATH"]}
    if home == "read-only":
        environment["HOME"] = str(install)
    as_stranger = []
    if os.getuid() == 0:  # a user with no account, who may read Python wherever it lies
        reads = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        as_stranger = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", *reads]
    elif home == "unknown":
        pytest.skip("only root can become a user with no account")
    for folder in (install, *(path for path in install.rglob("*") if path.is_dir())):
        folder.chmod(0o555)
    before = files(install)
    command = [*as_stranger, sys.executable, "-c", PREDICT]
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = done.stderr.splitlines()
    assert "set NUMBA_CACHE_DIR" in line
    assert files(install) == before
    assert not list(work.iterdir())


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return lambda: cache.stored_or_built(cache.path_for("kernel", "", ".o"), lambda: b"code", "CPU")


def test_versions_long_out_of_use_are_removed_and_nothing_else_is(store, tmp_path):
    days_unused = {"a" * 16: 1, "b" * 16: 29, "c" * 16: 31, "notes": 400}
    for name, days in days_unused.items():
        (folder := tmp_path / "xpnn" / name).mkdir(parents=True)
        (folder / "kernel.o").touch()
        os.utime(folder, (time.time() - days * 86400,) * 2)
    store()
    left = {path.name for path in (tmp_path / "xpnn").iterdir()}
    assert days_unused.keys() - left == {"c" * 16}


def test_reading_counts_as_use(crowded):
    (version,) = (crowded / "xpnn").iterdir()
    os.utime(version, (0, 0))
    run_python(PREDICT, NUMBA_CACHE_DIR=crowded)
    assert version.stat().st_mtime > 0


def test_nothing_is_stored_once_the_package_has_changed_under_the_process(
    store, tmp_path, monkeypatch
):
    cache.path_for("kernel", "", ".o")
    monkeypatch.setattr(cache, "_hash_of_sources", lambda: "upgraded")
    assert store() == b"code"
    assert not files(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="no limit on the size of files")
def test_a_full_disk_leaves_no_draft(tmp_path):
    code = """
        import resource
        from xpnn_kernels.cache import path_for, stored_or_built

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert stored_or_built(path_for("k", "", ".o"), lambda: bytes(999), "CPU") == bytes(999)
    """
    run_python(code, NUMBA_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert not files(tmp_path)
