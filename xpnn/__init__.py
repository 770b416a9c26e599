"""xpnn: fast training of small and mid-size neural networks."""

import importlib
from typing import TYPE_CHECKING, Any

from xpnn.activations import (
    elu,
    elu_deriv,
    gelu,
    gelu_deriv,
    leaky_relu,
    leaky_relu_deriv,
    relu,
    relu_deriv,
    sigmoid,
    sigmoid_deriv,
    softmax,
    softplus,
    softplus_deriv,
    swish,
    swish_deriv,
    tanh,
    tanh_deriv,
)
from xpnn.backend.arrays import get_array_module
from xpnn.backend.devices import available_devices
from xpnn.callbacks import Checkpoint, EarlyStopping
from xpnn.errors import DeviceError, DivergenceError, ModelFileError, TracingError
from xpnn.gradient_check import check_gradients
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.attention import MultiHeadAttention
from xpnn.layers.augmentation import RandomCrop, RandomFlip
from xpnn.layers.base import BaseLayer
from xpnn.layers.convolution import Conv1D
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.embedding import Embedding, PositionEmbedding
from xpnn.layers.images import AvgPool2D, Conv2D, GlobalAvgPool, MaxPool2D
from xpnn.layers.masking import mask_of
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import GRU, LSTM
from xpnn.layers.rescale import HoldOutputs, Rescale
from xpnn.layers.reshape import Flatten
from xpnn.layers.residual import Residual
from xpnn.layers.upsampling import Upsample2D
from xpnn.loading import load
from xpnn.losses import mse, mse_deriv, to_categorical
from xpnn.network import Network
from xpnn.optimizers import SGD, Adam, AdamW, Muon, RMSprop
from xpnn.runtime.carrying import State
from xpnn.schedules import CosineDecay, OneCycle, StepDecay
from xpnn.training.callback import Callback
from xpnn.training.history import History

if TYPE_CHECKING:
    from xpnn import datasets, plot, random
    from xpnn.autodiff import constant, grad, stop_gradient
    from xpnn.estimators.classical.hebbian import HebbianLearner
    from xpnn.estimators.classical.linear import LinearRegression
    from xpnn.estimators.classical.perceptron import Perceptron
    from xpnn.estimators.classical.som import SelfOrganizingMap
    from xpnn.estimators.classical.threshold import McCullochPitts
    from xpnn.estimators.mlp.classifier import MLPClassifier
    from xpnn.estimators.mlp.regressor import MLPRegressor
    from xpnn.estimators.tabular.classifier import TabularClassifier
    from xpnn.estimators.tabular.regressor import TabularRegressor

# Names whose modules are slow to import, and so are loaded on first use: name, module.
_LAZY: dict[str, str] = {
    "grad": "xpnn.autodiff",
    "stop_gradient": "xpnn.autodiff",
    "constant": "xpnn.autodiff",
    "MLPClassifier": "xpnn.estimators.mlp.classifier",
    "MLPRegressor": "xpnn.estimators.mlp.regressor",
    "TabularClassifier": "xpnn.estimators.tabular.classifier",
    "TabularRegressor": "xpnn.estimators.tabular.regressor",
    "HebbianLearner": "xpnn.estimators.classical.hebbian",
    "LinearRegression": "xpnn.estimators.classical.linear",
    "McCullochPitts": "xpnn.estimators.classical.threshold",
    "Perceptron": "xpnn.estimators.classical.perceptron",
    "SelfOrganizingMap": "xpnn.estimators.classical.som",
}

__all__ = [
    "GRU",
    "LSTM",
    "SGD",
    "ActivationLayer",
    "Adam",
    "AdamW",
    "AvgPool2D",
    "BaseLayer",
    "BatchNorm",
    "Callback",
    "Checkpoint",
    "Conv1D",
    "Conv2D",
    "CosineDecay",
    "DeviceError",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "FCLayer",
    "Flatten",
    "GlobalAvgPool",
    "HebbianLearner",
    "History",
    "HoldOutputs",
    "LayerNorm",
    "LinearRegression",
    "MLPClassifier",
    "MLPRegressor",
    "MaxPool2D",
    "McCullochPitts",
    "ModelFileError",
    "MultiHeadAttention",
    "Muon",
    "Network",
    "OneCycle",
    "Perceptron",
    "PositionEmbedding",
    "RMSprop",
    "RandomCrop",
    "RandomFlip",
    "Rescale",
    "Residual",
    "SelfOrganizingMap",
    "State",
    "StepDecay",
    "TabularClassifier",
    "TabularRegressor",
    "TracingError",
    "Upsample2D",
    "available_devices",
    "check_gradients",
    "constant",
    "datasets",
    "elu",
    "elu_deriv",
    "gelu",
    "gelu_deriv",
    "get_array_module",
    "grad",
    "leaky_relu",
    "leaky_relu_deriv",
    "load",
    "mask_of",
    "mse",
    "mse_deriv",
    "plot",
    "random",
    "relu",
    "relu_deriv",
    "sigmoid",
    "sigmoid_deriv",
    "softmax",
    "softplus",
    "softplus_deriv",
    "stop_gradient",
    "swish",
    "swish_deriv",
    "tanh",
    "tanh_deriv",
    "to_categorical",
]


def __getattr__(name: str) -> Any:
    # Importing the last of these starts MPI, so it is in no list of names.
    if name in ("datasets", "plot", "random", "distributed"):
        return importlib.import_module(f"xpnn.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
