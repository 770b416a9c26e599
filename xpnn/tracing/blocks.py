"""Parts of a trace that record themselves against `Ops`, as a convolution or an LSTM does."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xpnn.backend.arrays import Shape
from xpnn.parameter import Parameter
from xpnn.tracing.array import Traced, emit, lift
from xpnn.tracing.rules import derivative, setting
from xpnn.tracing.tape import Site, current, recording, refusal


def read(parameter: Parameter) -> Traced:
    """Where it lies, unless it is another network's with another dtype or device."""
    tape = current()
    with recording(None):
        array = parameter.value
    if not tape.reads_in_place(array):
        return lift(array)
    return emit("parameter", [], parameter.shape, "f", (parameter, id(array)))


@dataclass(frozen=True)
class Block:
    """Two with equal keys compute the same."""

    key: Hashable
    name: str = field(compare=False)
    record: Callable[..., Any] = field(compare=False)
    """record(ops, *inputs) gives the output and its way back, or for a "call" the outputs."""
    parameters: Sequence[Parameter] = field(default=(), compare=False)
    site: Site | None = field(default=None, compare=False)
    runs_backward: bool = False
    """Whether its way back must run even if no gradient is wanted: it takes its own step."""
    layer: Any = field(default=None, compare=False)
    takes_mask: bool = False
    """Whether its last argument is the mask of its input, or of its context."""
    takes_context: bool = False
    """Whether it has a second input. Its way back then gives both gradients."""


def block(
    part: Block, x: Traced, shape: Shape, mask: Traced | None = None, context: Traced | None = None
) -> Traced:
    """It has a first derivative, by x and by its parameters. A step always asks for a pulse's."""
    pulse = [emit("pulse", [], (1,), "f")] if part.runs_backward else []
    args = [x, context, *map(read, part.parameters), *pulse, mask]
    part = replace(part, takes_mask=mask is not None, takes_context=context is not None)
    return emit("block", [arg for arg in args if arg is not None], shape, "f", part)


def mask_from(y: Traced) -> Traced:
    """The one that a block has made for its output."""
    return emit("block_mask", [y], (*y.shape[:2], 1), "f")


def call(part: Block, inputs: Sequence[Traced], shapes: Sequence[Shape]) -> list[Traced]:
    """It has no derivative."""
    return _parts(emit("call", list(inputs), (), "f", part), shapes)


def _parts(whole: Traced, shapes: Sequence[Shape]) -> list[Traced]:
    return [emit("part", [whole], shape, "f", place) for place, shape in enumerate(shapes)]


@derivative("block")
def _(error: Traced, y: Traced, *args: Traced) -> Any:
    part = setting(y)
    shapes = [arg.shape for arg in args[: len(args) - part.takes_mask]]
    whole = emit("block_gradients", [error, y], (), "f", part)
    return [*_parts(whole, shapes), *[None] * part.takes_mask]


@derivative("part")
def _(error: Traced, y: Traced, whole: Traced) -> Any:
    part = setting(whole)
    raise refusal(
        f"{part.name} has no second derivative",
        "take xpnn.grad only through dense layers, activations, LayerNorm and array code",
        part.site,
    )


@derivative("block_gradients")
def _(error: Traced, y: Traced, *args: Traced) -> Any:
    raise AssertionError("its parts refuse first")
