"""Memory in which layers carry something over from one call of a network to the next."""

from typing import TYPE_CHECKING

from xpnn.backend.arrays import Array, Shape
from xpnn.backend.tensor import Tensor

if TYPE_CHECKING:
    from xpnn.backend.recorder import Recorder

NEEDS_ALL_STEPS = "it needs all the steps at once, so it cannot go on from a state"
CANNOT_CARRY = (
    "a layer of your own makes a step depend on its place or on other steps, which a state cannot "
    "carry; leave that to the built-in layers, such as PositionEmbedding"
)


class Carried:
    """The caller fills these arrays before a run, and reads them after it."""

    def __init__(self, ops: "Recorder", room: int) -> None:
        self._ops, self.room = ops, room
        self.values: list[Array] = []
        self.histories: list[Array] = []
        self.limits: list[tuple[Array, int, str]] = []
        """Counts of the steps so far, the most that each may be, and the layer that says so."""
        self.holds: object = None
        """Tells which state its arrays are up to date with."""

    @property
    def layout(self) -> object:
        """What all the calls that serve one state have alike."""
        return [array.shape for array in self.values], [a.shape[::2] for a in self.histories]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.values, *self.histories))

    def kept(self, shape: Shape) -> Tensor:
        """Zeros in the first call, and after that whatever the last call left in it."""
        return self._new(shape, self.values)

    def history(self, new: Tensor) -> Tensor:
        """(n, room + length, width): what earlier calls gave here, then zeros, then `new`."""
        count, length, width = new.shape
        whole = self._new((count, self.room + length, width), self.histories)
        self._ops.copy(new, whole[:, self.room :])
        return whole

    def _new(self, shape: Shape, arrays: list[Array]) -> Tensor:
        arrays.append(self._ops.xp.zeros(shape, self._ops.dtype))
        return Tensor.of(arrays[-1])
