"""All that a piece of code could read, so that its trace is never used after any of it changes.

It is found by following names: from a function to the globals and closures that it mentions, and
from an object to those of its attributes that any such function mentions.
"""

import contextlib
import dis
import enum
import functools
import operator
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from xpnn import revision
from xpnn.backend.arrays import Array, lies_on_gpu, to_host
from xpnn.parameter import Parameter
from xpnn.tracing.tape import Site

_ABSENT = object()
_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath),
    *(np.generic, np.dtype, np.ufunc, CodeType),
)
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_PURE_PACKAGES = {"xpnn", "numpy", "scipy", "cupy", "math", "functools", "itertools", "operator"}
# With one of these, code can reach an attribute that it does not name.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
SOURCES_OF_CHANCE = {"default_rng", "RandomState", "SystemRandom", "urandom"}
GLOBAL_DRAWS = {"random", "rvs", "sample"}
_CLOCKS = time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time


class _Attributes(Mapping[str, Any]):
    """Those that an object's `__dict__` does not have: its slots or its properties."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._names = list(names)
        self.get = functools.partial(getattr, owner)  # type: ignore[method-assign]

    def __getitem__(self, name: str) -> Any:
        return self.get(name, _ABSENT)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Change(NamedTuple):
    name: str
    is_random: bool = False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _bytes(array: Array) -> bytes:
    return to_host(array).tobytes()


def _state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return str(hash(generator.getstate()))
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return repr(state)


class Watch:
    """`is_blind` says that the code can reach something whose changes cannot be seen."""

    def __init__(self, root: Any, reads_in_place: Callable[[Array], bool]) -> None:
        self.is_blind = False
        self.objects: list[Any] = []
        """Each one of a user's class or of xpnn's that was reached."""
        self._reads_in_place = reads_in_place
        package = str(getattr(root, "__module__", "")).partition(".")[0]
        self._package = None if package in sys.stdlib_module_names else package
        self._names = {"forward"}
        self._codes: list[CodeType] = []
        self._seen: dict[int, Any] = {}
        self._namespaces: list[tuple[Mapping[str, Any], set[str], Any]] = []
        self._attributes: list[tuple[dict[str, Any], set[str]]] = []
        """Of each object. A new one could hide its class's."""
        self._revision = revision.current
        self._announced: list[tuple[dict[str, Any], str, Any]] = []
        """What never changes without a new revision, and so is seldom looked at."""
        self._mappings: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._cells: list[tuple[CellType, Any, str]] = []
        self._containers: list[tuple[Any, list[Any], str]] = []
        self.arrays: list[tuple[Array, bytes, str]] = []
        self._generators: list[Any] = []
        self._clock: str | None = None
        self._has_iterator = False
        self._visit(root, "it")
        while self._follow_names():
            pass
        self.is_blind |= not self._names.isdisjoint(("globals", "eval"))
        if not self._names.isdisjoint(GLOBAL_DRAWS) or id(np.random) in self._seen:
            self._generators += [np.random.mtrand._rand, random._inst]
        self._states = list(map(_state, self._generators))
        self._getters: list[Any] = [mapping.get for mapping in self._mappings]
        self._absent = [_ABSENT] * len(self._keys)

    @property
    def may_draw_unseen(self) -> bool:
        """Whether it can make a generator of its own, whose draws show only in their effects."""
        return not self._names.isdisjoint(SOURCES_OF_CHANCE)

    @property
    def is_all_built_in(self) -> bool:
        """Whether it reaches only xpnn's own layers, which do the same on every run."""
        return not (self._codes or self._generators or self.is_blind)

    @property
    def ever_changing(self) -> str | None:
        """The name by which it reads a clock or advances an iterator."""
        return self._clock or ("next" if self._has_iterator and "next" in self._names else None)

    def reads(self, name: str) -> bool:
        return name in self._keys

    def mention_of(self, *names: str) -> Site | None:
        """A line of the code that has one of these."""
        for code in self._codes:
            for step in dis.get_instructions(code):
                if isinstance(step.argval, str) and step.argval in names and step.positions:
                    return Site(code.co_filename, step.positions.lineno or code.co_firstlineno)
        return None

    def holds(self) -> bool:
        """Whether the code would surely do what it did."""
        if (mark := revision.current) is not self._revision:
            if any(own.get(key, _ABSENT) is not value for own, key, value in self._announced):
                return False
            self._revision = mark
        return not self.is_blind and self._first_change() is None

    def _first_change(self) -> str | None:
        now = list(map(operator.call, self._getters, self._keys, self._absent))
        if not all(map(operator.is_, now, self._values)):
            return self._keys[list(map(operator.is_, now, self._values)).index(False)]
        for attributes, names in self._attributes:
            if len(attributes) != len(names):
                return min(attributes.keys() ^ names)
        for cell, value, name in self._cells:
            if _contents(cell) is not value:
                return name
        for container, before, name in self._containers:
            items = _items(container)
            if len(items) != len(before) or not all(map(operator.is_, items, before)):
                return name
        for array, content, name in self.arrays:
            if _bytes(array) != content:
                return name
        return None

    def change(self) -> Change | None:
        """What running the code has altered."""
        if list(map(_state, self._generators)) != self._states:
            return Change("a random generator", is_random=True)
        name = self._first_change()
        return None if name is None else Change(name)

    def restore(self) -> None:
        """Undo what running the code has altered, but for random generators."""
        for mapping, key, value in zip(self._mappings, self._keys, self._values, strict=True):
            if mapping.get(key, _ABSENT) is not value and isinstance(mapping, dict):
                mapping.pop(key) if value is _ABSENT else mapping.update({key: value})
        for attributes, names in self._attributes:
            for name in attributes.keys() - names:
                del attributes[name]
        for cell, value, _ in self._cells:
            if value is not _ABSENT:
                cell.cell_contents = value
        for container, items, _ in self._containers:
            if list(map(id, _items(container))) != list(map(id, items)):
                _refill(container, items)
        for array, content, _ in self.arrays:
            if not lies_on_gpu(array) and _bytes(array) != content:
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)

    def _is_users(self, module: Any) -> bool:
        package = (module := str(module)).partition(".")[0]
        if package in _PURE_PACKAGES and not module.startswith("xpnn.bench"):
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        is_library = package in sys.stdlib_module_names or "-packages" in file
        return not is_library or package in ("__main__", self._package)

    def _entry(self, mapping: Mapping[str, Any], key: str) -> None:
        self._mappings.append(mapping)
        self._keys.append(key)
        self._values.append(value := mapping.get(key, _ABSENT))
        if value is not _ABSENT:
            self._visit(value, key)

    def _follow_names(self) -> bool:
        """Look up every name that is known so far in every namespace. Says if any was new."""
        count, is_reflective = len(self._keys), not self._names.isdisjoint(_REFLECTION)
        for mapping, done, owner in self._namespaces:  # which grows
            wanted = {key for key in mapping if key in self._names}
            if isinstance(owner, type):
                wanted |= {key for key, value in mapping.items() if _is_special(key, value)}
            if isinstance(owner, ModuleType) and not self._is_users(owner.__name__):
                # A library's functions are taken to be pure, but it may hold data: os.environ.
                wanted = {key for key in wanted if not isinstance(mapping[key], ModuleType)}
            elif is_reflective:
                wanted |= {key for key in mapping if not key.startswith("__")}
            for key in sorted(wanted - done):
                done.add(key)
                self._entry(mapping, key)
        return len(self._keys) > count

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._has_iterator |= isinstance(value, Iterator)
        if any(value is clock for clock in _CLOCKS):
            self._clock = name
        elif isinstance(value, np.ndarray) or lies_on_gpu(value):
            self.is_blind |= value.dtype.hasobject
            self.arrays.append((value, _bytes(value), name))
        elif isinstance(value, Parameter):
            self._parameter(value, name)
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _PURE_PACKAGES:
                self._namespaces.append((vars(value), set(), value))
        elif isinstance(value, type):
            for base in value.__mro__:
                if self._is_users(base.__module__) and (
                    base is value or id(base) not in self._seen
                ):
                    self._seen[id(base)] = base
                    self._namespaces.append((vars(base), set(), base))
        else:
            self._object(value, name)

    def _parameter(self, parameter: Parameter, name: str) -> None:
        """Kernels read its array where it lies, unless they need a converted copy."""
        array = parameter.value
        if parameter.networks:
            self._announced.append((vars(parameter), "_value", array))
        else:
            self._mappings.append(vars(parameter))
            self._keys.append("_value")
            self._values.append(array)
        if not self._reads_in_place(array) or not parameter.networks:
            self.arrays.append((array, _bytes(array), name))

    def _function(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if not self._is_users(function.__globals__.get("__name__")):
            for name, cell in cells:  # a decorator's wrapper, or the result of `grad`
                if callable(held := _contents(cell)):
                    self._visit(held, name)
            return
        names = set(_names_in(function.__code__))
        self._names |= names
        self._codes.append(function.__code__)
        self._entry(_Attributes(function, ()), "__code__")  # a notebook's autoreload replaces it
        for name, cell in cells:
            self._cells.append((cell, held := _contents(cell), name))
            self._visit(None if held is _ABSENT else held, name)
        self._visit(function.__defaults__, "a default argument")
        self._visit(function.__kwdefaults__, "a default argument")
        for name in sorted(names):
            if name in function.__globals__:
                self._entry(function.__globals__, name)
            elif name in sys.modules and self._is_users(name):  # it may import it
                self._visit(sys.modules[name], name)
        if vars(function):
            self._namespaces.append((vars(function), set(), function))

    def _object(self, value: Any, name: str) -> None:
        kind = type(value)
        is_open = kind is SimpleNamespace or self._is_users(kind.__module__)
        is_container = isinstance(value, list | tuple | dict | set | frozenset | deque)
        if is_container:
            items = _items(value)
            if not isinstance(value, tuple | frozenset):
                self._containers.append((value, items, name))
            for item in items:
                self._visit(item, name)
        if (parts := _parts_of(value)) is not None:
            for part in parts:
                self._visit(part, name)
        elif getattr(kind, "_announces_edits", None) and value._announces_edits():
            self.objects.append(value)
            self._announced += [
                (vars(value), k, vars(value).get(k, _ABSENT)) for k in value._watched()
            ]
            for parameter in value._parameters.values():
                self._visit(parameter, name)
        elif hasattr(kind, "_watched") or is_open:
            self.objects.append(value)
            self._visit(kind, name)
            members = (item for base in kind.__mro__ for item in vars(base).items())
            slots = [key for key, member in members if isinstance(member, MemberDescriptorType)]
            if others := [*slots, *getattr(kind, "_watched_if_read", ())]:
                self._namespaces.append((_Attributes(value, others), set(), value))
            if (attributes := getattr(value, "__dict__", None)) is not None:
                always = set(value._watched() if hasattr(kind, "_watched") else ())
                for key in sorted(always):
                    self._entry(attributes, key)
                if is_open:
                    self._namespaces.append((attributes, always, value))
                    self._attributes.append((attributes, set(attributes)))
        elif not is_container and not _is_pure(value):
            self.is_blind = True


def _is_special(key: str, value: Any) -> bool:
    """A method that Python calls without its name being written."""
    return key.startswith("__") and key != "__init__" and isinstance(value, FunctionType)


def _parts_of(value: Any) -> Iterable[Any] | None:
    """Of something that only wraps functions or objects."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, value.args, value.keywords
    if isinstance(value, np.vectorize):
        return (value.pyfunc,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return (value.__wrapped__,)
    if isinstance(value, BuiltinMethodType):  # such as the bound `append` of a list
        return (value.__self__,)
    return None


def _is_pure(value: Any) -> bool:
    """A library's function that is not written in Python, or the getter of a named tuple."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    is_function = callable(value) and hasattr(value, "__name__")
    return (is_function and package in _PURE_PACKAGES) or hasattr(type(value), "__get__")


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        container.update(zip(items[:half], items[half:], strict=True))
    else:
        with contextlib.suppress(AttributeError):
            container.extend(items)
        if isinstance(container, set):
            container.update(items)
