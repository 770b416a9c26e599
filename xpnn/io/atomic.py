"""Replacing a file so that, whatever happens, it is either the old one or the new one."""

import contextlib
import errno
import os
import re
import stat
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO, TypeAlias

from xpnn.io import disk

PathLike: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | memoryview

_CHUNK_BYTES = 1 << 20
_WINDOWS_MAX_PATH = 260
_SHORT_NAMES_TRIED = 32
# Windows reports a path that is too long as missing, or as invalid.
_FAULTS_OF_A_NAME = {errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT, errno.EINVAL}
# The character before a draft's random digits says whether other writers may remove it.
_SWEPT, _SPARED = ".", "~"


class FileInUseError(PermissionError):
    """The new file was ready, but the system would not let it take the old one's place."""


class _Target:
    """Behind any link. A rename would replace what `open` refuses or writes into, so that fails."""

    def __init__(self, path: PathLike) -> None:
        path = os.path.expanduser(path)
        self.path = os.path.realpath(path) if os.path.islink(path) else path
        self._folder, self._name = os.path.split(self.path)
        self._stem = f".{self._name[:50]}"  # short enough to leave room for the rest, in any script
        self._short_stem = f".{zlib.crc32(os.fsencode(self._name)):08x}"
        try:
            self._mode = os.stat(self.path).st_mode
        except FileNotFoundError:
            self._mode = 0
        if stat.S_ISDIR(self._mode) or not self._name:
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if self._mode and not stat.S_ISREG(self._mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        if self._mode and not os.access(self.path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _draft_names(self, mark: str) -> Iterator[str]:
        """None is shorter than the target's name, so a draft shows that the target's path fits.

        After the first they are exactly as long, for a path that has no room to spare.
        """
        width = len(self._name)
        yield f"{self._stem}{mark}{os.urandom(8).hex()}".ljust(width - 8, "0") + ".partial"
        start = self._short_stem + mark
        for _ in range(_SHORT_NAMES_TRIED):
            name = (start + os.urandom(width).hex()[: max(4, width - len(start))])[-width:]
            if name != self._name.lower():
                yield name

    def _create_draft(self, mark: str) -> BinaryIO:
        for name in self._draft_names(mark):
            try:
                return open(os.path.join(self._folder, name), "xb")
            except OSError as error:
                if error.errno not in _FAULTS_OF_A_NAME:
                    raise
                failure = error
        length = len(os.path.abspath(self.path))
        if length >= _WINDOWS_MAX_PATH and os.path.isdir(self._folder or os.curdir):
            raise OSError(errno.ENAMETOOLONG, f"The path is too long, at {length} characters")
        raise failure

    @contextlib.contextmanager
    def draft(self, mark: str = _SWEPT) -> Iterator[BinaryIO]:
        """A new file beside it, with its permissions. It is removed unless it has been renamed."""
        file = self._create_draft(mark)
        try:
            with file:
                if self._mode:
                    with contextlib.suppress(OSError):  # this disk has no modes
                        os.chmod(file.name, stat.S_IMODE(self._mode))
                yield file
        finally:
            with contextlib.suppress(OSError):
                os.unlink(file.name)

    def sweep(self) -> None:
        """Remove the drafts of writers that were killed. A live one that loses its own retries."""
        long, short = (re.escape(stem + _SWEPT) for stem in (self._stem, self._short_stem))
        draft = re.compile(long + r"[0-9a-f]{16,}\.partial|" + short + "[0-9a-f]{4,}")
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder or os.curdir):
                if draft.fullmatch(name):
                    with contextlib.suppress(OSError):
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
    disk.sync(file.fileno())


def _replace(target: _Target, parts: Sequence[Bytes], mark: str, wait: bool) -> None:
    with target.draft(mark) as file:
        _write_to_disk(file, parts)
        file.close()
        try:
            disk.once_free(partial(disk.rename, file.name, target.path), wait=wait)
        except OSError as error:
            if not disk.is_in_use(error):
                raise
            reason = f"{str(error.strerror).rstrip('.')}; another program may have the file open"
            raise FileInUseError(error.errno, reason) from None


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror or error} (nothing was written; an earlier file is unchanged)"
        kind = FileInUseError if isinstance(error, FileInUseError) else OSError
        raise kind(error.errno, reason, os.fspath(path)) from None


def require_writable(path: PathLike) -> None:
    with _naming(path), _Target(path).draft() as file:
        file.write(b"\0")


def write_atomically(path: PathLike, *parts: Bytes, wait: bool = True) -> None:
    """The file holds these, one after another. If it is in use, `wait` gives that time to end."""
    with _naming(path):
        target = _Target(path)
        target.sweep()
        try:
            _replace(target, parts, _SWEPT, wait)
        except FileNotFoundError:  # another writer may have swept the draft away
            _replace(target, parts, _SPARED, wait)
    disk.sync_folder_of(target.path)
