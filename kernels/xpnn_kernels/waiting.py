"""Long calls that Ctrl-C can cut short."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def interruptibly(work: Callable[[], T]) -> T:
    """Wait for `work` in another thread. If the wait is interrupted, its result is dropped.

    For native calls that are deaf to signals, and for the compiler, whose finalisers swallow them.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="xpnn")
    try:
        thread.start()
    except RuntimeError:  # no thread is to be had
        return work()
    thread.join()
    return future.result()
