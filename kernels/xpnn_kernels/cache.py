"""Compiled kernels on disk.

Numba's own cache misses edits to a callee in another file, trusts a damaged file, and needs Numba
imported, which takes longer than a small network takes to train. So machine code is kept here,
each file named by a hash of all that shaped it, and each with a checksum.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_VERSION_DIGITS = 16
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600


def cache_folder() -> Path | None:
    """It has a folder for each version of this package. None for a user who has no home."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "xpnn")
    import platformdirs  # here, so that .ci/gpu runs where it is not installed

    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("xpnn")).is_absolute():
            return folder / "kernels"
    return None


def path_for(name: str, description: str, suffix: str) -> Path:
    """`description` holds all that shapes the code, beside this package's own source."""
    digest = hashlib.sha256(f"{_version()} {description}".encode()).hexdigest()
    folder = cache_folder() or Path(os.devnull)  # under which nothing can be read or made
    return folder / _version() / f"{name}_{digest[:32]}{suffix}"


def is_empty() -> bool:
    """Whether nothing at all is stored for this version of the package."""
    return (folder := cache_folder()) is None or not os.path.exists(folder / _version())


def stored_or_built(path: Path, build: Callable[[], bytes], hardware: str) -> bytes:
    code = _read(path)
    if code is None:
        _announce(hardware, _make_room(path.parent))
        code = build()
        # After an upgrade under a running process, its code may come from either version.
        if _hash_of_sources() == _version():
            _write(path, code)
    _note_use(path.parent)
    return code


def _hash_of_sources() -> str:
    """A package that was installed without its source cannot vouch for any stored code."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources) or os.urandom(16)).hexdigest()[:_VERSION_DIGITS]


_version = cache(_hash_of_sources)


@cache
def _note_use(version: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(version)


@cache
def _make_room(version: Path) -> bool:
    """Make its folder, and remove those long out of use. Returns whether it can be written."""
    import shutil  # only a process that compiles needs it

    with contextlib.suppress(OSError):
        version.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        version.mkdir(exist_ok=True, mode=0o700)
        for other in version.parent.glob("[0-9a-f]" * _VERSION_DIGITS):
            if other != version and time.time() - other.stat().st_mtime > _SECONDS_KEPT_UNUSED:
                shutil.rmtree(other, ignore_errors=True)
    return os.access(version, os.W_OK)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    return code if stored[:_CHECKSUM_BYTES] == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{os.urandom(16).hex()}")
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@cache
def _announce(hardware: str, can_store: bool) -> None:
    import logging  # only a process that compiles needs it

    sequel = (
        f"later runs load them from {cache_folder()}"
        if can_store
        else "to keep them for later runs, set NUMBA_CACHE_DIR to a folder that can be written"
    )
    logging.getLogger("xpnn").warning("xpnn: compiling kernels for this %s; %s", hardware, sequel)
