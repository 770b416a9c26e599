"""All that a file can name without the caller's help. Nothing is ever imported by name."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from xpnn.activations import FUNCTIONS
from xpnn.io.container import MOST_LAYERS, TOO_MANY_LAYERS
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.attention import MultiHeadAttention
from xpnn.layers.augmentation import RandomCrop, RandomFlip
from xpnn.layers.base import BaseLayer
from xpnn.layers.convolution import Conv1D
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.embedding import Embedding, PositionEmbedding
from xpnn.layers.images import AvgPool2D, Conv2D, GlobalAvgPool, MaxPool2D
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import GRU, LSTM
from xpnn.layers.rescale import HoldOutputs, Rescale
from xpnn.layers.reshape import Flatten
from xpnn.layers.residual import Residual
from xpnn.layers.tree import walk
from xpnn.layers.upsampling import Upsample2D
from xpnn.losses import mse, mse_deriv
from xpnn.optimizers import SGD, Adam, AdamW, Muon, RMSprop
from xpnn.schedules import CosineDecay, OneCycle, StepDecay


def _by_name(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


LAYERS = _by_name(
    *(FCLayer, ActivationLayer, Dropout, Flatten, Residual, BatchNorm, LayerNorm),
    *(Rescale, HoldOutputs),
    *(Conv1D, Conv2D, MaxPool2D, AvgPool2D, GlobalAvgPool, Upsample2D, RandomCrop, RandomFlip),
    *(Embedding, PositionEmbedding, MultiHeadAttention, LSTM, GRU),
)
SETTINGS = _by_name(SGD, Adam, AdamW, Muon, RMSprop, StepDecay, CosineDecay, OneCycle)
"""Dataclasses, whose fields are their constructors' arguments."""

_OWN_FUNCTIONS = _by_name(mse, mse_deriv, *(f for pair in FUNCTIONS.values() for f in pair))
PURE_FUNCTIONS = {
    **{f"xpnn.{name}": function for name, function in _OWN_FUNCTIONS.items()},
    **{f"numpy.{f.__name__}": f for f in vars(np).values() if isinstance(f, np.ufunc)},
}
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def require_few_layers(layers: Sequence[BaseLayer]) -> None:
    """Shared layers count at each use, since nesting them multiplies the work."""
    for count, _ in enumerate(walk(layers), 1):
        if count > MOST_LAYERS:
            raise ValueError(TOO_MANY_LAYERS)


class Missing:
    """Stands in for code of the user's that only training needs, and that `load` was not given."""

    def __init__(self, name: str, place: str) -> None:
        self.__name__, self.place = name, place

    def __call__(self, *arguments: Any) -> NoReturn:
        other = "call set_loss" if self.place.startswith("loss") else "pass optimizer= to fit"
        raise ValueError(
            f"the saved network's {self.place} was your own code, which a file cannot hold; "
            f"pass custom={{{self.__name__!r}: ...}} to xpnn.load, or {other}"
        )

    def __repr__(self) -> str:
        return f"<{self.__name__}, not supplied>"
