"""Sharing work among cores so that no result depends on how many there are.

The engine can split one step among threads, but its sums then round by the split. Here each piece
of work has one thread to itself.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from xpnn.backend.threads import thread_limit, works_alone
from xpnn.network import Network

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_ROWS_OF_A_PIECE = 6144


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
        return list(pool.map(partial(_alone, work), pieces))
    finally:
        stop()
        pool.shutdown(cancel_futures=True)


def predict(net: Network, x: np.ndarray) -> np.ndarray:
    if len(x) <= _ROWS_OF_A_PIECE:
        return _alone(net.predict, x)
    pieces = [x[start : start + _ROWS_OF_A_PIECE] for start in range(0, len(x), _ROWS_OF_A_PIECE)]
    return np.concatenate(on_cores(net.predict, pieces, net.device))
