"""Compiling kernels in the same way whatever the user has set Numba to do for their own code.

Kernels are made of machine instructions, so they cannot run as Python, and they have no way to
raise an error. They are also cached for later processes, which may have other settings. Numba has
no option of a single function that overrides these.
"""

import contextlib
from collections.abc import Iterator

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_DEFAULTS = {
    "DISABLE_JIT": 0,
    "BOUNDSCHECK": None,
    "LOOP_VECTORIZE": 1,
    "SLP_VECTORIZE": 0,
    "DEBUGINFO_DEFAULT": 0,
    "CUDA_DEBUGINFO_DEFAULT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
    "DEBUG_JIT": 0,
}


@contextlib.contextmanager
def default_settings(optimisation: int = 3) -> Iterator[None]:
    """Other threads wait to compile until the user's settings are back."""
    ours = _DEFAULTS | {"OPT": type(config.OPT)(optimisation)}
    with global_compiler_lock:
        config.reload_config()  # or the compiler would, and undo the change
        cpu_target.target_context.codegen()  # made once for the process, from the user's settings
        chosen = {name: getattr(config, name) for name in ours}
        vars(config).update(ours)
        try:
            yield
        finally:
            vars(config).update(chosen)
