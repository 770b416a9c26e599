"""What a pickle holds: a public name and a versioned form, so that internals are free to change.

`blank` and `layer` are the only code of xpnn's that a pickle names. They must stay in this module.
"""

import importlib
from typing import Any, ClassVar

from xpnn.checks import is_built_in
from xpnn.errors import ModelFileError

VERSION = 2
"""Of model files and pickles alike."""

FORM = "_stored_form"
"""The key of the versioned form in an object's state. The other keys are plain attributes."""


def require_known(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ModelFileError(f"it is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ModelFileError(
            f"it has format version {version}, from a newer xpnn; this one reads up to version "
            f"{VERSION}, so upgrade it"
        )


class Stored:
    """A subclass lists its `_internals`, and turns them to and from plain data."""

    _internals: ClassVar[tuple[str, ...]] = ()

    def _describe(self) -> dict[str, Any]:
        return {}

    def _restore(self, form: dict[str, Any]) -> None:
        return None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind: Any = type(self)
        if is_built_in(self):
            is_distributed = kind.__module__.startswith("xpnn.distributed")
            kind = "distributed." * is_distributed + kind.__name__
        return blank, (VERSION, kind), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in self._internals}
        return plain | {FORM: {"version": VERSION, **self._describe()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if FORM not in state:
            from xpnn.io.migration import pickles

            state = pickles.upgraded(self, state)
        require_known(state[FORM]["version"])
        vars(self).update({name: value for name, value in state.items() if name != FORM})
        self._restore(state[FORM])


def blank(version: int, kind: str | type) -> Any:
    """An object with no state yet, of a class of the user's or one that xpnn has by this name."""
    require_known(version)
    if isinstance(kind, str):
        package, _, name = f"xpnn.{kind}".rpartition(".")
        module = importlib.import_module("xpnn.parameter" if name == "Parameter" else package)
        return object.__new__(getattr(module, name))
    return object.__new__(kind)


def layer(form: dict[str, Any]) -> Any:
    """A built-in layer."""
    from xpnn.io.pickling import restore_layer

    require_known(form["version"])
    return restore_layer(form)
