"""The parameters that both estimators have, and their checks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpnn.checks import fraction, named, not_negative, positive, switch, unless, whole_number
from xpnn_kernels.formulas import activations

ACTIVATIONS: dict[str, str | None] = {
    "identity": None,
    "logistic": "sigmoid",
    **{name: name for name in activations.ACTIVATIONS if name != "softmax"},
}
"""From the estimators' names to the engine's."""

_CHOICES = {
    "activation": ACTIVATIONS,
    "solver": dict.fromkeys(("lbfgs", "sgd", "adam")),
    "learning_rate": dict.fromkeys(("constant", "invscaling", "adaptive")),
}
_CHECKED: dict[Any, tuple[str, ...]] = {
    not_negative: ("alpha", "power_t", "tol", "momentum"),
    positive: ("learning_rate_init", "epsilon"),
    fraction: ("validation_fraction", "beta_1", "beta_2", "dropout"),
    whole_number: ("max_iter", "max_fun"),
    switch: ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "scale"),
    unless("auto", whole_number): ("batch_size",),
}


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """scikit-learn's keywords in its order, then xpnn's."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    scale: bool = True
    dropout: float = 0.0
    device: str = "auto"


def hidden_sizes(settings: Settings) -> list[int]:
    sizes = settings.hidden_layer_sizes
    return [
        whole_number("each of hidden_layer_sizes", size)
        for size in (sizes if np.iterable(sizes) else [sizes])
    ]


def check_settings(settings: Settings) -> None:
    for name, known in _CHOICES.items():
        named(name, getattr(settings, name), known)
    for check, names in _CHECKED.items():
        for name in names:
            check(name, getattr(settings, name))
    if settings.momentum > 1:
        raise ValueError(f"momentum must be between 0 and 1, not {settings.momentum!r}")
    if settings.n_iter_no_change != math.inf:
        whole_number("n_iter_no_change", settings.n_iter_no_change)
    if settings.dropout and settings.solver == "lbfgs":
        raise ValueError("dropout needs solver='adam' or 'sgd': L-BFGS cannot follow a noisy loss")
