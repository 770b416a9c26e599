"""The tape: every value that traced code has computed, in order."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array, Shape, lies_on_gpu
from xpnn.errors import TracingError
from xpnn.parameter import Parameter, active_tape

_LIBRARIES = ("xpnn.", "xpnn_kernels.", "numpy.", "contextlib", "functools")


class Site(NamedTuple):
    """A place in the user's code."""

    file: str
    line: int
    span: tuple[int | None, ...] = ()
    """Of the expression."""

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}'


def _users_frame() -> Any:
    """The innermost that is neither xpnn's nor NumPy's."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def user_site() -> Site:
    frame = _users_frame()
    span = _spans(frame.f_code)[frame.f_lasti // 2]
    return Site(frame.f_code.co_filename, frame.f_lineno, span)


@lru_cache(maxsize=256)
def _spans(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def _is_library(module: str) -> bool:
    return module.startswith(_LIBRARIES) and not module.startswith("xpnn.bench")


def refusal(fault: str, cure: str, site: Site | None = None) -> TracingError:
    """If the fault is inside another package, the line is the one that called it."""
    if site is None:
        frame = inner = _users_frame()
        while "-packages" in frame.f_code.co_filename and frame.f_back is not None:
            if _is_library(frame.f_back.f_globals.get("__name__", "")):
                break
            frame = frame.f_back
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        package = inner.f_globals.get("__name__", "").partition(".")[0]
        if package != frame.f_globals.get("__name__", "").partition(".")[0]:
            fault = f"this call into {package} cannot be traced"
            cure = "write it in NumPy, with dense arrays, or give the layer a backward"
    return TracingError(f"{site}: {fault}; {cure}")


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One value: the primitive `op` applied to `args`."""

    op: str
    args: tuple[Node, ...]
    setting: Any
    """What the primitive needs beyond its arguments, such as the axes of a transpose."""
    shape: Shape
    kind: str
    """"f", "i" or "b". Whole numbers and booleans are held as floats too."""
    number: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Tape:
    """The same computation is written down once, however often it is asked for."""

    def __init__(self, dtype: np.dtype, device: str = "cpu") -> None:
        self.dtype, self.device = dtype, device
        self.nodes: list[Node] = []
        self.constants: dict[Node, np.ndarray] = {}
        """The numbers and arrays that the user's code brought in. Kernels read them from memory."""
        self.sites: dict[Node, Site] = {}
        self.is_in_library = False
        """While true, a number is part of a formula, and is compiled into its kernel."""
        self.is_in_grad = False
        """While true, what is traced may be differentiated twice."""
        self.training = False
        self.owned: set[int] = set()
        """The layers of the network that is being traced, by `id`."""
        self.network_input: Node | None = None
        """Of the innermost network, if it is one array."""
        self.serial = 0
        """Tells apart calls that look alike but are not, such as two draws of noise."""
        self.value_asked: TracingError | None = None
        """Code that catches this refusal would take a way that it never takes on real arrays."""
        self.masks: Any = None
        """A `Masks`, once some sequences are known to be padded."""
        self._known: dict[Hashable, Node] = {}

    def reads_in_place(self, array: Array) -> bool:
        """Weights of another dtype or device are copied, so a change in them must be looked for."""
        return array.dtype == self.dtype and lies_on_gpu(array) == (self.device != "cpu")

    def read(self, parameter: Parameter) -> Any:
        from xpnn.tracing.blocks import read  # with the rest of tracing, which is slow to import

        return read(parameter)

    def refusal_to_assign(self, name: str) -> TracingError:
        return refusal(f"traced code cannot assign to {name}", "do it in a callback")

    def add(
        self, op: str, args: Iterable[Node], shape: Shape, kind: str = "f", setting: Any = None
    ) -> Node:
        if 0 in shape:
            raise refusal(f"an array of shape {shape} is empty", "leave it out with an `if`")
        args = tuple(args)
        key = op, args, setting, shape, kind
        if (node := self._known.get(key)) is None:
            node = self._known[key] = Node(op, args, setting, shape, kind, len(self.nodes))
            self.nodes.append(node)
        return node

    def constant(self, array: np.ndarray, kind: str) -> Node:
        """Equal values are one only if they come from one place, so no kernel depends on them."""
        site, values = user_site(), np.array(array, self.dtype, order="C")
        key = site, array.shape, kind, values.tobytes()
        if (node := self._known.get(key)) is None:
            node = self._known[key] = self.add("constant", (), array.shape, kind, len(self.nodes))
            self.constants[node], self.sites[node] = values, site
        return node

    def downstream(self, sources: Iterable[Node]) -> set[Node]:
        """These, and all that is computed from them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.args):
                found.add(node)
        return found

    def between(self, sources: Sequence[Node], root: Node) -> tuple[Tape, dict[Node, Node]]:
        """A tape that computes the root from these as its inputs, and each node's twin there."""
        needed = {root}
        for node in reversed(self.nodes):
            if node in needed and node not in sources:
                needed.update(node.args)
        tape, twins = Tape(self.dtype, self.device), {}
        for node in sorted(needed, key=lambda node: node.number):
            if node in sources:
                twins[node] = tape.add("input", (), node.shape, node.kind, node.number)
                continue
            args = (twins[arg] for arg in node.args)
            twins[node] = tape.add(node.op, args, node.shape, node.kind, node.setting)
            if node in self.constants:
                tape.constants[twins[node]] = self.constants[node]
        return tape, twins

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    @property
    def largest_whole(self) -> int:
        """Its floats count exactly this far."""
        return 2 << np.finfo(self.dtype).nmant

    @contextlib.contextmanager
    def in_library(self) -> Iterator[None]:
        before, self.is_in_library = self.is_in_library, True
        try:
            yield
        finally:
            self.is_in_library = before


active: ContextVar[Tape | None] = active_tape


@contextlib.contextmanager
def recording(tape: Tape | None) -> Iterator[None]:
    """With None, code runs on plain arrays again."""
    token = active.set(tape)
    try:
        yield
    finally:
        active.reset(token)


def current() -> Tape:
    if (tape := active.get()) is None:
        raise escaped()
    return tape


def escaped() -> TracingError:
    return refusal(
        "this array is a stand-in that was kept from traced code, and has no values",
        "return it from forward with the other outputs, and read it from predict",
    )
