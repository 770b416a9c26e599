"""Replacing a file so that, whatever happens, it is either the old one or the new one."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def _target(path: PathLike) -> Path:
    """Behind any link. A rename would replace what `open` refuses or writes into, so that fails."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return target


def _draft_prefix(target: Path) -> str:
    return f".{target.name[:50]}."  # short enough to leave room for the rest, in any script


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[Path]:
    draft = target.with_name(f"{_draft_prefix(target)}{secrets.token_hex(8)}.partial")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _sweep(target: Path) -> None:
    """Remove the drafts of writers that were killed. A live writer that loses its own retries."""
    pattern = re.compile(re.escape(_draft_prefix(target)) + r"[0-9a-f]{16}\.partial")
    with contextlib.suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(target.parent)):
            target.with_name(name).unlink(missing_ok=True)


def _try_to_replace(target: Path, content: bytes) -> bool:
    with _draft(target) as draft, contextlib.ExitStack() as stack:
        file = stack.enter_context(open(draft, "xb"))
        with contextlib.suppress(OSError):  # there is no old file, or no modes on this disk
            shutil.copymode(target, draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        stack.close()
        try:
            os.replace(draft, target)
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
    with _naming(path), _draft(_target(path)) as draft:
        draft.write_bytes(b"\0")


def write_atomically(path: PathLike, content: bytes) -> None:
    with _naming(path):
        target = _target(path)
        _sweep(target)
        while not _try_to_replace(target, content):
            pass
