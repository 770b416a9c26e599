"""A network's traced layers as ONNX nodes, for any number of rows.

A trace has fixed shapes. Three of them suggest how its sizes and constants follow the rows, and
that guess is then compared with traces at other numbers of rows.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count, islice
from typing import Any

import numpy as np

from xpnn.backend.arrays import Shape
from xpnn.data.fields import Packed
from xpnn.errors import TracingError
from xpnn.io.onnx.graph import Edge, Graph, Port
from xpnn.io.onnx.listing import Listing, difference, listed
from xpnn.io.onnx.primitives import TRUTH, WHOLE, Writer
from xpnn.io.onnx.rows import Unfollowed, generalised, shape_at, specialised
from xpnn.runtime.model import Model

_ALWAYS_CHECKED, _CHECKED_IF_SMALL = (2, 3, 4, 5, 8, 32), (256, 4096, 65536)
_MOST_ELEMENTS = 2**24  # a trace holds its constants, and float32 indexes this far


def dtype_of(kind: str, model: Model) -> np.dtype:
    return {"f": model.dtype, "i": WHOLE, "b": TRUTH}[kind]


def fixed_rows(model: Model, shape: Any) -> int | None:
    """How many rows the model takes, if it needs all of its data at once."""
    if None in shape:
        raise ValueError(
            "a traced layer is exported for one shape of sample, so input_shape cannot hold None"
        )
    trace = model.outline(shape).trace
    return trace.call.rows if trace and trace.call.rows != 2 else None


def _listing(model: Model, shape: Shape, rows: int) -> Listing:
    try:
        # Asked for gradients, a trace says why it cannot be made, and does not call on Python.
        trace = model.trace(rows, shape, False, None, False, True)
    except TracingError as error:
        raise TypeError(f"cannot export code that cannot be traced: {error}") from error
    assert trace is not None
    if trace.calls_python:
        raise TypeError("cannot export a built-in layer's subclass whose forward cannot be traced")
    if not trace.has_output:
        raise ValueError("each output must be an array with a row for each sample")
    tape, inputs, outputs = trace.ends()
    return listed(tape, list(inputs.values()), list(outputs.values()))


def _for_any_rows(model: Model, shape: Shape) -> tuple[Listing, Listing | None]:
    """And another for one row, if the first does not hold there."""

    @cache
    def at(rows: int) -> Listing:
        try:
            return _listing(model, shape, rows)
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"cannot export a model that fails on a batch of {rows}: {error}"
            ) from error

    # With as many rows as some other axis is long, the tracer may take two things for one.
    sizes = np.concatenate([step.shape for step in at(2).steps])
    counts = list(islice((rows for rows in count(11, 6) if (sizes % rows).all()), 3))
    listings = {rows: at(rows) for rows in counts}
    try:
        with np.errstate(all="ignore"):
            general = generalised(listings)
        for rows in (*counts, *_ALWAYS_CHECKED, *_CHECKED_IF_SMALL):
            largest = max(shape_at(step, rows).prod(dtype=float) for step in general.steps)
            if rows in _CHECKED_IF_SMALL and largest > _MOST_ELEMENTS:
                break
            if (step := _difference(general, at(rows), rows)) is not None:
                raise Unfollowed(step)
    except Unfollowed as error:
        (step,) = error.args
        place = f"{step.site}: " if step and step.site else ""
        raise ValueError(
            f"{place}cannot export code that changes with the number of rows in a way that one "
            "graph cannot follow, as when it branches on len(x), loops over the rows, or takes "
            "only some of them; compute each row of the output from its own row of x"
        ) from None
    return general, None if _difference(general, at(1), 1) is None else at(1)


def _difference(general: Listing, actual: Listing, rows: int) -> Any:
    with np.errstate(all="ignore"):
        return difference(specialised(general, rows), actual)


def write(graph: Graph, model: Model, shape: Shape, inputs: Sequence[Port]) -> list[Edge]:
    """The outputs of the last traced layer, then any mask that it hands on."""
    output = model.shapes(shape)[model.traced]
    kinds = [field.kind for field in output.fields] if isinstance(output, Packed) else ["f"]

    def written(listing: Listing) -> list[Edge]:
        dtypes = [dtype_of(kind, model) for kind in [*kinds, "f"][: len(listing.outputs)]]
        graph.next_states = []  # each branch has its own, which leave it among its outputs
        return Writer(graph, inputs).write(listing, dtypes) + graph.next_states

    if graph.carries_state and (trace := model.outline(shape).trace) is not None:
        trace.require_stepwise()
    if rows := fixed_rows(model, shape):
        general, alone = _listing(model, shape, rows), None
    else:
        general, alone = _for_any_rows(model, shape)
    if alone is None:
        edges = written(general)
    else:
        is_alone = graph.add("Equal", graph.size(inputs[0].edge, 0), graph.integers(1))
        edges = graph.either(is_alone, partial(written, alone), partial(written, general))
    graph.next_states = edges[len(general.outputs) :]
    return edges[: len(general.outputs)]
