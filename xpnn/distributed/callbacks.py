"""Seeing, between epochs, that the ranks still hold the same network."""

import zlib
from typing import Any

import numpy as np

from xpnn.distributed.job import job
from xpnn.runtime.model import calls_python
from xpnn.training.history import History


def require_same_answers(net: Any, history: History) -> None:
    """No gradient of what a user's layer trains by itself reaches the other ranks."""
    if not calls_python(net.layers, None):
        return
    shape = job().gather(min(net._fit.data.shapes))[0]
    x = np.full((1, *shape), 0 if net.layers[0].takes_tokens else 0.5)
    if len(set(job().gather(zlib.crc32(net.predict(x))))) > 1:
        raise ValueError(
            "the ranks' networks have drifted apart, because a layer of yours holds values that "
            "they do not share; declare those with add_parameter"
        )
