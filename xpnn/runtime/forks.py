"""Locks that survive a fork. The thread that held one does not exist in the child."""

# joblib, which counts the cores on first need, imports this. That fails once the main thread has
# ended, though another may still be about to train.
import concurrent.futures.process  # noqa: F401
import os
import sys
import threading
import weakref
from functools import cached_property
from typing import Protocol


class Locking(Protocol):
    def make_locks(self) -> None: ...


_holders: weakref.WeakSet[Locking] = weakref.WeakSet()

setting_up = threading.RLock()
"""Held while any network takes in its layers, which threads may ask for at once."""


def keep_unlocked(holder: Locking) -> None:
    """Have it make its locks, now and again in each forked child."""
    holder.make_locks()
    _holders.add(holder)


def _renew_locks() -> None:
    global setting_up
    setting_up = threading.RLock()
    for holder in _holders:
        holder.make_locks()
    # In Python 3.11 each cached_property has one lock for all of its class's instances.
    modules = [module for name, module in sys.modules.items() if name.startswith("xpnn")]
    kinds = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    for member in (member for kind in kinds for member in vars(kind).values()):
        if isinstance(member, cached_property) and "lock" in vars(member):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
