"""Compiled kernels on disk.

Numba's own cache misses edits to a callee in another file, trusts a damaged file, and needs Numba
imported, which takes longer than a small network takes to train. So machine code is kept here,
each file named by a hash of all that shaped it, and each with a checksum.
"""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen, "xpnn") if chosen else platformdirs.user_cache_path("xpnn") / "kernels"


def path_for(name: str, description: str, suffix: str) -> Path:
    """`description` holds all that shapes the code, beside this package's own source."""
    digest = hashlib.sha256(f"{_fingerprint()} {description}".encode()).hexdigest()
    return cache_folder() / f"{name}_{digest[:32]}{suffix}"


def stored_or_built(path: Path, build: Callable[[], bytes], hardware: str) -> bytes:
    code = _read(path)
    if code is None:
        _announce(hardware)
        code = build()
        _write(path, code)
    return code


@cache
def _fingerprint() -> str:
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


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
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)


@cache
def _announce(hardware: str) -> None:
    logging.getLogger("xpnn").warning(
        "xpnn: compiling kernels for this %s; later runs load them from %s",
        hardware,
        cache_folder(),
    )
