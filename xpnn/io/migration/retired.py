"""Stand-ins for the classes that unversioned pickles name, and that are gone.

`pickle` looks a class up before any code of xpnn's can see the data. So the module that defines an
outermost class, which is looked up first, calls `stand_in_for` as it is imported.
"""

import sys
from types import ModuleType

from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer
from xpnn.runtime import state

_RETIRED: dict[str, dict[str, type]] = {
    "xpnn.estimators.mlp.frames": {"FrameEncoder": object},
    "xpnn.estimators.mlp.model": {"Standardise": BaseLayer, "ThinFCLayer": FCLayer},
}
"""By module and name, what each stand-in derives from. It only holds the pickled attributes."""

sys.modules["xpnn.training.state"] = state  # where `TrainingState` and `Clock` were


def stand_in_for(package: str) -> None:
    """Any module of that package that still exists must have been imported."""
    for module, classes in _RETIRED.items():
        if module.startswith(f"{package}."):
            home = sys.modules.setdefault(module, ModuleType(module))
            for name, base in classes.items():
                setattr(home, name, type(name, (base,), {"__module__": module}))
