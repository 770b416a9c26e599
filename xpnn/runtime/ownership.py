"""Taking layers into a network, without harm to any other that has them."""

import weakref
from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Protocol

import numpy as np

from xpnn.caller import warn
from xpnn.layers.base import BaseLayer, FusedLayer
from xpnn.layers.tree import parameters_of, reachable, walk
from xpnn.parameter import Parameter
from xpnn.runtime.state import Stream, TrainingState


class Owner(Protocol):
    """A network."""

    layers: list[BaseLayer]

    @property
    def dtype(self) -> np.dtype: ...


def _belongs_to_float64(parameter: Parameter, net: Owner) -> bool:
    """To such a network that had it before this one, and has it still."""
    earlier = takewhile(lambda other: other is not net, (known() for known in parameter.networks))
    return any(
        other is not None and other.dtype == np.float64 and parameter in parameters_of(other.layers)
        for other in earlier
    )


def claim(net: Owner, parameters: Iterable[Parameter]) -> None:
    own = weakref.ref(net)
    for parameter in parameters:
        if own not in parameter.networks:
            parameter.networks = [*(known for known in parameter.networks if known()), own]


def set_to_predict(layers: Sequence[BaseLayer]) -> None:
    """Called by hand, a network's layer should do what `predict` does, and change no statistic."""
    for layer in reachable(layers):
        if not layer._is_in_network:
            vars(layer).update(training=False, _is_in_network=True)


class Roster:
    """What a network has taken in, so that one more layer costs nothing for those before it."""

    def __init__(self) -> None:
        self.layers: list[BaseLayer] = []
        self._members: dict[int, BaseLayer] = {}
        self._parameters: dict[Parameter, None] = {}
        self._places: dict[int, int] = {}
        """Where each layer first comes, of the `_walked` that a step records."""
        self._walked, self._has_users = 0, False
        self._unseeded: dict[int, BaseLayer] = {}
        """The members that have no random stream yet, by their numbers."""

    def _check(self, net: Owner, layers: Sequence[BaseLayer]) -> None:
        for index, layer in enumerate(layers, len(self.layers)):
            if not isinstance(layer, BaseLayer):
                raise TypeError(
                    f"layer {index} must be an instance of xpnn.BaseLayer, not {layer!r}"
                )
        places = ChainMap[int, int]({}, self._places)
        for index, layer in enumerate(walk(layers), self._walked):
            if layer.has_own_backward and places.setdefault(id(layer), index) != index:
                raise ValueError(
                    f"layers {places[id(layer)]} and {index} are the same {layer!r}, which can "
                    "remember only one input; make one for each place"
                )
        for layer in reachable(layers) if net.dtype == np.float32 else ():
            if any(_belongs_to_float64(parameter, net) for parameter in layer._parameters.values()):
                raise ValueError(
                    f"{layer!r} belongs to a float64 network, whose weights this float32 one "
                    "would round. To share it pass dtype='float64', or else take a copy with "
                    "copy.deepcopy"
                )

    def admit(
        self, net: Owner, layers: Sequence[BaseLayer], state: TrainingState, is_seeded: bool
    ) -> None:
        """Give the layers the network's dtype, and its seed's weights where they have none yet."""
        self._check(net, layers)
        parameters = [one for one in parameters_of(layers) if one not in self._parameters]
        if is_seeded and any(parameter.is_scaled_draft for parameter in parameters):
            warn(
                "a layer's first weights were multiplied before it joined the network, so the seed "
                "does not decide them; use layer.scale_weights(factor)"
            )
        for number, parameter in enumerate(parameters, len(self._parameters)):
            parameter.join(net.dtype, partial(state.random, Stream.WEIGHTS, number))
        claim(net, parameters)
        set_to_predict(layers)
        self.layers += layers
        self._parameters |= dict.fromkeys(parameters)
        for layer in walk(layers):
            self._places.setdefault(id(layer), self._walked)
            self._walked += 1
            self._has_users |= layer.is_users or layer.runs_in_python
        for layer in reachable(layers):
            if id(layer) not in self._members:
                self._unseeded[len(self._members)] = layer
                self._members[id(layer)] = layer
        while self._has_users and self._unseeded:  # only a user's layer calls another's `forward`
            number, layer = self._unseeded.popitem()
            if isinstance(layer, FusedLayer):
                layer.seed_alone(partial(state.random, Stream.HELD_LAYERS, number))
