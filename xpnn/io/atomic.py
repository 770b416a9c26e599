"""Replacing a file so that, whatever happens, it is either the old one or the new one."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | memoryview

_DRAFT_ENDING = re.compile(r"[0-9a-f]{16}\.partial")
_CHUNK_BYTES = 1 << 20


class _Target:
    """Behind any link. A rename would replace what `open` refuses or writes into, so that fails."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self._folder, name = os.path.split(self.path)
        self._prefix = f".{name[:50]}."  # short enough to leave room for the rest, in any script
        try:
            self._mode = os.stat(self.path).st_mode
        except FileNotFoundError:
            self._mode = 0
        if stat.S_ISDIR(self._mode) or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if self._mode and not stat.S_ISREG(self._mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        if self._mode and not os.access(self.path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    @contextlib.contextmanager
    def draft(self) -> Iterator[BinaryIO]:
        """A new file beside it, with its permissions. It is removed unless it has been renamed."""
        path = os.path.join(self._folder, f"{self._prefix}{os.urandom(8).hex()}.partial")
        try:
            with open(path, "xb") as file:
                if self._mode:
                    with contextlib.suppress(OSError):  # this disk has no modes
                        os.chmod(path, stat.S_IMODE(self._mode))
                yield file
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def sweep(self) -> None:
        """Remove the drafts of writers that were killed. A live one that loses its own retries."""
        prefix = self._prefix
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(prefix) and _DRAFT_ENDING.fullmatch(name, len(prefix)):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(os.path.join(self._folder, name))


def _write_to_disk(file: BinaryIO, parts: Sequence[Bytes]) -> None:
    """The disk is set to work on each chunk while the next is copied, which shortens the wait."""
    written = handed_over = 0
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            written += file.write(memoryview(part)[start : start + _CHUNK_BYTES])
            if written - handed_over >= _CHUNK_BYTES and hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):  # it is only advice
                    length = written - handed_over
                    os.posix_fadvise(file.fileno(), handed_over, length, os.POSIX_FADV_DONTNEED)
                handed_over = written
    file.flush()
    os.fsync(file.fileno())


def _try_to_replace(target: _Target, parts: Sequence[Bytes]) -> bool:
    with target.draft() as file:
        _write_to_disk(file, parts)
        file.close()
        try:
            os.replace(file.name, target.path)
        except FileNotFoundError:
            return False
    return True


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror or error} (nothing was written; an earlier file is unchanged)"
        raise OSError(error.errno, reason, os.fspath(path)) from None


def require_writable(path: PathLike) -> None:
    with _naming(path), _Target(path).draft() as file:
        file.write(b"\0")


def write_atomically(path: PathLike, *parts: Bytes) -> None:
    """The file holds these, one after another."""
    with _naming(path):
        target = _Target(path)
        target.sweep()
        while not _try_to_replace(target, parts):
            pass
