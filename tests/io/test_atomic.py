import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from xpnn.io.atomic import require_writable, write_atomically


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net").write_bytes(b"old")
    return tmp_path / "net"


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_file_and_nothing_else(call, error, path, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(type(error), match=r"^$|No space left.*unchanged.*/net'"):
        write_atomically(path, b"new")
    assert (os.listdir(path.parent), path.read_bytes()) == (["net"], b"old")


def test_drafts_of_killed_writers_do_not_pile_up(path):
    code = """if True:
        import os, sys, xpnn.io.atomic as atomic
        os.fsync = lambda file: os.kill(os.getpid(), 9)
        atomic.write_atomically(sys.argv[1], b"new")"""
    for _ in range(2):
        assert subprocess.call([sys.executable, "-c", code, path]) == -signal.SIGKILL
        assert (len(os.listdir(path.parent)), path.read_bytes()) == (2, b"old")
    path.with_name(".net.notes.partial").touch()
    write_atomically(path, b"new")
    assert sorted(os.listdir(path.parent)) == [".net.notes.partial", "net"]


def test_writers_at_once_all_succeed_and_never_mix(path):
    def write(number):
        write_atomically(path, bytes([number]) * 100_000)
        content = path.read_bytes()
        return len(content), len(set(content))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, range(40))) == {(100_000, 1)}
    assert os.listdir(path.parent) == ["net"]


def test_parts_of_any_size_are_joined(path):
    parts = [b"a", b"", os.urandom(2_500_000), memoryview(os.urandom(700_000)), b"z"]
    write_atomically(path, *parts)
    assert path.read_bytes() == b"".join(parts)


def test_links_modes_and_long_names_are_kept(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (1, b"new", 0o600)
    write_atomically(path.with_name("n" * 255), b"")


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    for bad in (pipe, path.parent, f"{path.parent}/folder/", path / "a", path.parent / "no" / "a"):
        for action in (require_writable, lambda bad: write_atomically(bad, b"new")):
            with pytest.raises(OSError, match="nothing was written"):
                action(bad)
    require_writable(path)
    assert sorted(os.listdir(path.parent)) == ["net", "pipe"]
    assert pipe.is_fifo()
