"""The operation that repeats others along the steps of a batch of sequences."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from xpnn.backend.arrays import Array
from xpnn.backend.operations import Map, Operation, Resolve
from xpnn.backend.tensor import Buffer, Tensor
from xpnn_kernels.formulas.arithmetic import selection


def moving(sequences: Tensor) -> Tensor:
    """In a loop's body, `sequences[:, time]`."""
    assert not sequences.step_stride
    return replace(sequences[:, 0], step_stride=sequences.strides[1])


@dataclass(eq=False)
class Loop(Operation):
    """Runs its body at each time below `count`. There, a tensor's step is the time.

    The body is products and formulas that keep the rows of the batch apart, so a thread can take
    its own rows through the whole loop. One time hands values to the next only in tensors that do
    not move. A temporary that one formula of the body hands whole to the next is the body's own.
    """

    body: list[Operation]
    count: int
    is_reversed: bool

    @property
    def times(self) -> range:
        return range(self.count)[:: -1 if self.is_reversed else 1]

    def over_time(self, tensor: Tensor) -> Tensor:
        """All that one of its body's tensors stands for. If that moves, time is a first axis."""
        if not tensor.step_stride:
            return tensor
        shape, strides = (self.count, *tensor.shape), (tensor.step_stride, *tensor.strides)
        return Tensor(tensor.buffer, shape, strides, tensor.offset)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(self.over_time(tensor) for op in self.body for tensor in op.reads)

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(self.over_time(tensor) for op in self.body for tensor in op.writes)

    @property
    def work(self) -> int:
        return self.count * sum(op.work for op in self.body)

    def reference(self, array: Resolve) -> None:
        arrays: dict[Tensor, Array] = {}

        def now(tensor: Tensor) -> Array:
            if (whole := arrays.get(tensor)) is None:
                whole = arrays[tensor] = array(self.over_time(tensor))
            return whole[time] if tensor.step_stride else whole

        for time in self.times:  # noqa: B007
            for op in self.body:
                op.reference(now)

    def keeping(self, needed: Collection[Buffer]) -> "Loop":
        """Without storing sequences that nothing reads later, as a prediction's gates."""
        needed, body = set(needed), []
        for op in reversed(self.body):
            kept = tuple(
                place
                for place, out in enumerate(op.writes)
                if not (out.step_stride and out.buffer.is_temporary) or out.buffer in needed
            )
            if isinstance(op, Map) and 0 < len(kept) < len(op.outputs):
                outputs = tuple(op.outputs[place] for place in kept)
                op = replace(op, formula=selection(op.formula, kept), outputs=outputs)
            needed.update(tensor.buffer for tensor in op.reads)
            body.append(op)
        return replace(self, body=body[::-1])


def unrolled_count(operations: Iterable[Operation]) -> int:
    """How many operations run, with each turn of a loop counted."""
    return sum(op.count * len(op.body) if isinstance(op, Loop) else 1 for op in operations)
