"""How each system makes a change outlast a loss of power, and waiting for a file in use."""

import ctypes
import errno
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

if sys.platform != "win32":
    import fcntl

Result = TypeVar("Result")

SECONDS_TO_WAIT = 3.0
_POLL_SECONDS = 0.002
_REPLACE_EXISTING, _WRITE_THROUGH = 0x1, 0x8  # MoveFileEx's flags
# With these, data was lost. Any other error says that the file system has no such request.
_DISK_FAILURES = {errno.EIO, errno.ENOSPC, errno.EDQUOT}


def is_in_use(error: OSError) -> bool:
    """Windows, and a share that it serves, deny some requests while a file is open elsewhere."""
    return isinstance(error, PermissionError) or error.errno == errno.EBUSY


def once_free(action: Callable[[], Result], *, wait: bool = True) -> Result:
    """Repeat an action on a file for as long as that is in use, up to `SECONDS_TO_WAIT`."""
    deadline = time.monotonic() + (SECONDS_TO_WAIT if wait else 0)
    while True:
        try:
            return action()
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(_POLL_SECONDS)


def sync(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno in _DISK_FAILURES:
                raise
    os.fsync(descriptor)


def rename(source: str, target: str) -> None:
    """As `os.replace`. The new name is on the disk after `sync_folder_of(target)`."""
    if sys.platform == "win32":
        move = ctypes.WinDLL("kernel32", use_last_error=True).MoveFileExW
        if not move(source, target, _REPLACE_EXISTING | _WRITE_THROUGH):
            raise ctypes.WinError(ctypes.get_last_error())
    else:
        os.replace(source, target)


def sync_folder_of(path: str) -> None:
    """Windows needs none, since `rename` writes through."""
    if sys.platform == "win32":
        return
    try:
        folder = os.open(os.path.dirname(path) or os.curdir, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno in _DISK_FAILURES:
            reason = f"{error.strerror} (it was written, but may not outlast a loss of power)"
            raise OSError(error.errno, reason, path) from None
