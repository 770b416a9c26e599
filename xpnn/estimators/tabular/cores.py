"""Sharing work among cores so that no result depends on how many there are.

The engine can split one step among threads, but its sums then round by the split. Here each piece
of work has one thread to itself.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, TypeVar

import numpy as np

from xpnn.backend.threads import thread_limit, works_alone
from xpnn.network import Network

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_ROWS_OF_A_BATCH = 384  # as `Network.predict` takes them
_ROWS_OF_A_PIECE = 16 * _ROWS_OF_A_BATCH


def _alone(work: Callable[[Piece], Result], piece: Piece) -> Result:
    before = works_alone.set(True)
    try:
        return work(piece)
    finally:
        works_alone.reset(before)


def on_cores(
    work: Callable[[Piece], Result],
    pieces: Sequence[Piece],
    device: str,
    stop: Callable[[], Any] = lambda: None,
) -> list[Result]:
    """The results, in order. After an error or Ctrl-C, `stop` hurries the pieces under way."""
    threads = min(thread_limit(), len(pieces)) if device == "cpu" else 1
    if threads == 1:
        return [_alone(work, piece) for piece in pieces]
    pool = ThreadPoolExecutor(threads, "xpnn")
    try:
        futures = [pool.submit(_alone, work, piece) for piece in pieces]
        for future in as_completed(futures):  # so that the first error is raised at once
            future.result()
        return [future.result() for future in futures]
    finally:
        stop()
        pool.shutdown(cancel_futures=True)


def _padded(net: Network, x: np.ndarray) -> np.ndarray:
    """Each new count of rows is traced anew, so only a few counts are used.

    One row goes as two, since its own kernels would round it differently than in a batch.
    """
    rows = len(x)
    size = max(1 << (rows - 1).bit_length(), 2) if rows <= 256 else rows + -rows % _ROWS_OF_A_BATCH
    return net.predict(x if size == rows else x.take(np.arange(size), 0, mode="wrap"))[:rows]


def predict(net: Network, x: np.ndarray) -> np.ndarray:
    """A row's answer does not depend on the other rows, or on the count of threads."""
    work = partial(_padded, net)
    if len(x) <= _ROWS_OF_A_PIECE:
        return _alone(work, x)
    pieces = [x[start : start + _ROWS_OF_A_PIECE] for start in range(0, len(x), _ROWS_OF_A_PIECE)]
    return np.concatenate(on_cores(work, pieces, net.device))
