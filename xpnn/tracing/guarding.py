"""Calling a user's code in a trace, and seeing that the trace stands for every later call."""

import contextlib
import inspect
from bisect import bisect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from xpnn.errors import TracingError
from xpnn.tracing.array import Traced, is_traced, lift
from xpnn.tracing.tape import Node, Site, current, recording, refusal
from xpnn.tracing.watch import GLOBAL_DRAWS, SOURCES_OF_CHANCE, Change, Watch

# A draw that decides a branch shows only when the branch differs.
_RUNS_TO_SEE_CHANCE = 32


def traced_parts(result: Any) -> list[Node]:
    if isinstance(result, dict | tuple | list):
        parts = result.values() if isinstance(result, dict) else result
        return [node for part in parts for node in traced_parts(part)]
    return [] if result is None else [lift(result).node]


def _fresh(value: Any) -> Any:
    """The code may change its arguments in place."""
    if isinstance(value, dict):
        return {name: _fresh(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_fresh, value))
    return Traced(value.node) if is_traced(value) else value


def start_of(code: Any) -> Site:
    function = inspect.unwrap(getattr(code, "forward", getattr(code, "func", code)))
    known = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return Site(known.co_filename, known.co_firstlineno) if known else Site(repr(code), 0)


def watching(root: Any) -> Watch:
    tape = current()
    with recording(None):
        return Watch(root, tape.reads_in_place)


@contextlib.contextmanager
def prepared(watch: Watch, change: Callable[[Any], dict[str, Any]]) -> Iterator[None]:
    """Give each object that the code can reach the attributes that `change` has for it."""
    edits = [(vars(one), new) for one in watch.objects if (new := change(one))]
    before = [{name: own[name] for name in new if name in own} for own, new in edits]
    try:
        for own, new in edits:
            own.update(new)
        yield
    finally:
        for (own, new), old in zip(edits, before, strict=True):
            for name in new:
                own.pop(name, None)
            own.update(old)


def guarded(
    root: Any, call: Callable[..., Any], args: tuple[Any, ...], change: Callable[[Any], Any]
) -> tuple[Any, Watch]:
    """The result of `call(*args)`, which runs the code of `root`, and a watch on what that reads.

    The first run may set something up. A second must change nothing, and add nothing to the tape.
    """
    tape = current()
    first = watch = watching(root)
    serial = tape.serial
    if (name := first.ever_changing) is not None:
        raise refusal(
            f"{name!r} gives something new each time, but this code is traced only once",
            "read net.steps_done or net.epochs_done, or set an attribute from a callback",
            first.mention_of(name) or start_of(root),
        )

    def run() -> tuple[Any, list[Node]]:
        tape.serial, tape.value_asked = serial, None
        with prepared(watch, change):
            result = call(*_fresh(args))
        if tape.value_asked is not None:
            raise tape.value_asked
        return result, traced_parts(result)

    try:
        result, nodes = run()
        if first.change() is not None:
            watch = watching(root)
        elif first.is_all_built_in:
            return result, watch
        known = len(tape.nodes)
        for _ in range(_RUNS_TO_SEE_CHANCE if watch.may_draw_unseen else 1):
            result, again = run()
            if (altered := watch.change()) is not None or again != nodes:
                raise _unrepeatable(root, watch, altered, tape.nodes[known:])
    except BaseException:
        first.restore()
        raise
    return result, watch


def _unrepeatable(root: Any, watch: Watch, altered: Change | None, new: list[Node]) -> TracingError:
    if altered is not None and not altered.is_random:
        return refusal(
            f"this code changes {altered.name!r} each time that it runs, but is traced only once",
            "return what you want to keep as an output, use a callback, or write a backward",
            watch.mention_of(altered.name) or start_of(root),
        )
    if any(node.op == "parameter" for node in new):
        fault = "this code makes a layer with new weights each time that it runs"
        return refusal(fault, "make the layer once, in __init__", start_of(root))
    sites = current().sites
    site = next((sites[node] for node in new if node in sites), None)
    return refusal(
        "this code is not the same each time that it runs, as with NumPy's random numbers, but is "
        "traced only once",
        "use xpnn.random.normal or xpnn.random.uniform, which are new at each step",
        site or watch.mention_of(*GLOBAL_DRAWS, *SOURCES_OF_CHANCE) or start_of(root),
    )


def require_no_alias(watch: Watch, weights: list[tuple[int, int]], root: Any) -> None:
    """NumPy would compute with such an array while tracing, from weights that are about to move.

    `weights` are the bounds of their memory, in order.
    """
    for array, _, name in watch.arrays:
        if type(array) is not np.ndarray or not array.size:
            continue
        start, stop = byte_bounds(array)
        if (before := bisect(weights, (stop,))) and weights[before - 1][1] > start:
            raise refusal(
                f"{name!r} is an array of the weights that are being trained",
                "keep the layer instead, and read its attribute in the traced code",
                start_of(root),
            )
