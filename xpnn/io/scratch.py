"""Telling the batch that a user's layer remembers from what it has learned.

`self.input = x` holds rows of the user's data, which must not travel in a model file. To drop a
weight would be worse, so an attribute counts only if the code shows that its value is never used.
"""

import dis
import inspect
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _mentions(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _mentions(constant) if isinstance(constant, CodeType) else (constant,)


def _is_on_variables(step: dis.Instruction) -> bool:
    return "FAST" in step.opname or "DEREF" in step.opname


def _start_of_try(code: CodeType) -> float:
    """The offset of the first `try`. A `with` or a comprehension has a handler too, but is none."""
    bytecode: Any = dis.Bytecode(code)
    handlers = {
        step.offset
        for step, following in pairwise(bytecode)
        if step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
    }
    starts = (entry.start for entry in bytecode.exception_entries if entry.target in handlers)
    return min(starts, default=math.inf)


def _always_assigned_first(code: CodeType) -> set[str]:
    """The attributes of `self` that every path through the code assigns before naming them."""
    assigned: set[str] = set()
    named: set[Any] = set()
    skippable_until, owner = 0, None
    steps, start_of_try = list(dis.get_instructions(code)), _start_of_try(code)
    for step in steps:
        if step.opname.startswith("RETURN"):
            break
        if step.offset == start_of_try:  # an exception may skip ahead, even past the last return
            for other in steps:
                if isinstance(other.argval, CodeType):
                    named.update(_mentions(other.argval))
                elif other.opname != "STORE_ATTR" and not _is_on_variables(other):
                    named.add(other.argval)
        if step.opcode in _JUMPS:
            skippable_until = max(skippable_until, step.argval)
        is_certain = step.offset >= skippable_until and step.argval not in named
        if step.opname == "STORE_ATTR" and is_certain and (owner,) == code.co_varnames[:1]:
            assigned.add(step.argval)
        if isinstance(step.argval, CodeType):
            named.update(_mentions(step.argval))
        if _is_on_variables(step):  # one, or two at once
            owner = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
        elif step.opname != "EXTENDED_ARG":
            owner = None
            named.add(step.argval)
    return assigned


@lru_cache(maxsize=256)
def _scratch_attributes(kind: type) -> frozenset[str]:
    """Those that `forward` always overwrites unread, and that only `backward` has a use for."""
    forward = getattr(kind, "forward", None)
    if not inspect.isfunction(forward):
        return frozenset()
    names = _always_assigned_first(forward.__code__)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            method = getattr(member, "fget", getattr(member, "func", member))
            is_other = method is not forward and name not in ("__init__", "backward")
            if is_other and inspect.isfunction(method := inspect.unwrap(method)):
                names.difference_update(_mentions(method.__code__))
    return frozenset(names)


def without_scratch(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy, with None for each batch."""
    scratch = _scratch_attributes(layer.__class__)
    return {name: None if name in scratch else value for name, value in attributes.items()}
