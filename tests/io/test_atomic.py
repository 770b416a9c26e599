import errno
import os
import stat
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import held_open
from xpnn.io import atomic, disk
from xpnn.io.atomic import require_writable, write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no such thing")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net").write_bytes(b"old")
    return tmp_path / "net"


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("call", ["sync", "rename"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_file_and_nothing_else(call, error, path, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(disk, call, fail)
    with pytest.raises(type(error), match=r"^$|No space left.*unchanged.*net'"):
        write_atomically(path, b"new")
    assert (os.listdir(path.parent), path.read_bytes()) == (["net"], b"old")


def kill_a_writer(path):
    code = """if True:
        import os, sys, xpnn.io.atomic as atomic
        atomic.disk.sync = lambda file: os._exit(9)
        atomic.write_atomically(sys.argv[1], b"new")"""
    assert subprocess.call([sys.executable, "-c", code, path]) == 9


def test_drafts_of_killed_writers_do_not_pile_up(path):
    for _ in range(2):
        kill_a_writer(path)
        assert (len(os.listdir(path.parent)), path.read_bytes()) == (2, b"old")
    path.with_name(".net.notes.partial").touch()
    write_atomically(path, b"new")
    assert sorted(os.listdir(path.parent)) == [".net.notes.partial", "net"]


def test_a_writer_that_others_keep_overtaking_succeeds(path, monkeypatch):
    rename = disk.rename

    def overtaken(draft, target):
        with monkeypatch.context() as patch:
            patch.setattr(disk, "rename", rename)
            write_atomically(path, b"quick")
        rename(draft, target)

    monkeypatch.setattr(disk, "rename", overtaken)
    write_atomically(path, b"slow")
    assert (os.listdir(path.parent), path.read_bytes()) == (["net"], b"slow")


def test_a_rename_that_never_finds_its_path_is_an_error(path, monkeypatch):
    monkeypatch.setattr(disk, "rename", failing(errno.ENOENT))
    with pytest.raises(FileNotFoundError, match="nothing was written"):
        write_atomically(path, b"new")
    assert os.listdir(path.parent) == ["net"]


def test_writers_at_once_all_succeed_and_never_mix(path):
    def write(number):
        write_atomically(path, bytes([number]) * 100_000)
        content = disk.once_free(path.read_bytes)
        return len(content), len(set(content))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, range(40))) == {(100_000, 1)}
    assert os.listdir(path.parent) == ["net"]


def test_parts_of_any_size_are_joined(path):
    parts = [b"a", b"", os.urandom(2_500_000), memoryview(os.urandom(700_000)), b"z"]
    write_atomically(path, *parts)
    assert path.read_bytes() == b"".join(parts)


@posix_only
def test_links_and_modes_are_kept(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (1, b"new", 0o600)


def assert_refused(path, message="nothing was written"):
    for action in (require_writable, lambda path: write_atomically(path, b"new")):
        with pytest.raises(OSError, match=message):
            action(path)


def test_only_a_regular_file_is_replaced(path):
    folder = path.parent
    for bad in (os.devnull, "", folder, f"{folder}/folder/", path / "a", folder / "no" / "a"):
        assert_refused(bad)
    require_writable(path)
    assert os.listdir(folder) == ["net"]


@posix_only
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert_refused(pipe)
    assert pipe.is_fifo()


def test_a_name_saves_if_the_system_allows_it(tmp_path):
    for name in ("n" * 100, "n" * 255, "n" * 256, "\N{SNOWMAN}" * 85):
        path = tmp_path / name
        try:
            path.touch()
        except OSError:
            assert_refused(path)
        else:
            write_atomically(path, b"new")
            assert path.read_bytes() == b"new"
            path.unlink()
        assert not os.listdir(tmp_path)


@posix_only
@pytest.mark.parametrize("name", ["a", "net", "run.safetensors", "n" * 120])
def test_the_longest_path_saves_though_no_longer_draft_fits(tmp_path, name):
    folder, length = tmp_path, os.pathconf(tmp_path, "PC_PATH_MAX") - 1
    while (room := length - len(os.fsencode(folder / name)) - 1) > 0:
        folder /= "f" * (room if room < 200 else 100)
    folder.mkdir(parents=True)
    if "." in name:
        kill_a_writer(folder / name)
    for content in range(20):
        require_writable(folder / name)
        write_atomically(folder / name, bytes([content]))
        assert (folder / name).read_bytes() == bytes([content])
    assert_refused(folder / f"{name}x", "too long")
    assert os.listdir(folder) == [name]


@pytest.mark.parametrize("width", [5, 40, 120])
def test_the_limit_of_windows_on_a_path(tmp_path, monkeypatch, width):
    """Unless long paths are turned on, it calls one of 260 characters or more missing."""

    def limited_open(path, mode):
        return failing(errno.ENOENT)() if len(path) >= 260 else open(path, mode)

    monkeypatch.setattr(atomic, "open", limited_open, raising=False)
    folder = tmp_path / ("f" * (259 - width - len(str(tmp_path)) - 2))
    folder.mkdir()
    write_atomically(folder / ("n" * width), b"new")
    assert_refused(folder / ("n" * (width + 1)), "too long, at 260 characters")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"new"]


def test_a_save_waits_for_a_reader(path, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS_TO_WAIT", 600)
    with held_open(path) as reader:
        threading.Timer(0.05, reader.close).start()
        write_atomically(path, b"new")
        assert reader.closed
    assert (os.listdir(path.parent), path.read_bytes()) == (["net"], b"new")


def test_a_reader_that_stays_is_named_as_the_cause(path, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS_TO_WAIT", 0.01)
    with held_open(path), pytest.raises(PermissionError, match="may have the file open"):
        write_atomically(path, b"new")
    assert (os.listdir(path.parent), path.read_bytes()) == (["net"], b"old")


@posix_only
@pytest.mark.parametrize("system", ["linux", "darwin", "darwin on a share"])
def test_the_file_is_synced_before_the_rename_and_its_folder_after(path, monkeypatch, system):
    synced = []

    def note(how, descriptor):
        status = os.fstat(descriptor)
        what = "folder" if os.path.samestat(status, path.parent.stat()) else status.st_size
        synced.append((how, what, path.read_bytes()))

    def control(descriptor, request):
        (failing(errno.ENOTSUP) if "share" in system else note)(request, descriptor)

    monkeypatch.setattr(os, "fsync", lambda descriptor: note("fsync", descriptor))
    monkeypatch.setattr(disk, "fcntl", types.SimpleNamespace(fcntl=control, F_FULLFSYNC="full"))
    monkeypatch.setattr(disk, "sys", types.SimpleNamespace(platform=system.split()[0]))
    monkeypatch.chdir(path.parent)
    write_atomically(path.name, b"newer")
    how = "full" if system == "darwin" else "fsync"
    assert synced == [(how, 5, b"old"), (how, "folder", b"newer")]


@posix_only
def test_a_folder_that_cannot_be_synced_is_an_error_only_if_the_disk_failed(path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(number)()

    monkeypatch.setattr(disk, "sync", sync)
    number = errno.EINVAL
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
    number = errno.EIO
    with pytest.raises(OSError, match="was written, but may not outlast"):
        write_atomically(path, b"newer")
