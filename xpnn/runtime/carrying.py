"""What a network remembers of its sequences from one call to the next."""

import copy
from typing import Self

from xpnn.backend.arrays import Array, beside, get_array_module
from xpnn.backend.carried import Carried

_LEAST_ROOM = 16


class State:
    """The steps that a network has seen so far, for a batch of sequences that comes in pieces.

    Pass the same one to `predict` or `step` with each piece, and the network goes on where it
    stopped. A new one starts new sequences.

        state = xpnn.State()
        logits = net.predict(prompt, state=state)
        logits = net.predict(next_token, state=state)

    It holds the states of recurrent layers, the keys and values of causal attention, the last
    inputs of causal convolutions, and the position. No gradient goes back into an earlier call.
    """

    def __init__(self) -> None:
        self._layout: object = None
        self._values: list[Array] = []
        self._histories: list[Array] = []
        self._lengths: list[int] = []
        """How many of each history's steps are in use."""
        self._version = object()

    def copy(self) -> Self:
        """One that goes on separately, as for another branch of a search."""
        return copy.deepcopy(self)

    __copy__ = copy

    @property
    def _room(self) -> int:
        """For earlier steps. It doubles, so that few calls have to be recorded."""
        longest = max(self._lengths, default=0)
        return longest and max(_LEAST_ROOM, 1 << (longest - 1).bit_length())

    def _load(self, carried: Carried) -> None:
        """Before a run. Until `_save`, the state stays as it is."""
        holds, carried.holds = carried.holds, None
        if holds is not self._version:
            self._fill(carried)
        for done, most, layer in carried.limits:
            if done.max() > most:
                raise ValueError(
                    f"the sequence is too long for {layer}, with the {int(done.max())} steps that "
                    "the state has seen; start a new State from the last of them"
                )

    def _save(self, carried: Carried) -> None:
        self._values = [array.copy() for array in carried.values]
        if self._layout is None:
            self._layout = carried.layout
            self._histories = [array[:, :0] for array in carried.histories]
            self._lengths = [0] * len(carried.histories)
        for place, array in enumerate(carried.histories):
            self._append(place, array, carried.room)
        carried.holds = self._version = object()

    def _fill(self, carried: Carried) -> None:
        if self._layout not in (None, carried.layout):
            raise ValueError(
                "this state is from another network, or from a batch with another number of rows; "
                "start a new xpnn.State()"
            )
        for array in (*carried.values, *carried.histories):
            array.fill(0)
        for array, saved in zip(carried.values, self._values, strict=False):
            array[...] = beside(saved, array)
        for array, saved, length in zip(
            carried.histories, self._histories, self._lengths, strict=False
        ):
            array[:, :length] = beside(saved[:, :length], array)

    def _append(self, place: int, array: Array, room: int) -> None:
        """The call's own array gets the new steps too, so that the next run copies nothing in."""
        new, start, saved = array[:, room:], self._lengths[place], self._histories[place]
        stop = self._lengths[place] = start + new.shape[1]
        if saved.shape[1] < stop:
            larger = get_array_module(new).zeros((len(new), 2 * stop, new.shape[2]), new.dtype)
            larger[:, :start] = beside(saved[:, :start], larger)
            saved = self._histories[place] = larger
        saved[:, start:stop] = beside(new, saved)
        if stop <= room:
            array[:, start:stop] = new
