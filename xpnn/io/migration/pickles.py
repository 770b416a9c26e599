"""The unversioned pickles of 0.1.0, which held each object's attributes as they were.

By the time that an object's state arrives here, the objects inside it have been made, of whatever
class now has their name. So they are read only as records, through `vars`.
"""

from typing import Any

from xpnn.io import model_file
from xpnn.io.migration.files import upgraded_clock
from xpnn.network import Network
from xpnn.parameter import Parameter
from xpnn.runtime import ownership
from xpnn.runtime.state import Clock
from xpnn.stored import FORM


def upgraded(owner: object, state: dict[str, Any]) -> dict[str, Any]:
    """The state as version 2 has it."""
    state = dict(state)
    if isinstance(owner, Parameter):
        form = _parameter(state)
    elif isinstance(owner, Network):
        form = _network(state)
    elif any(kind.__name__ == "BaseMLP" for kind in type(owner).__mro__):
        from xpnn.io.migration.estimators import mlp_form  # which imports scikit-learn

        form = mlp_form(state)
    else:  # a classical learner, whose attributes are all plain
        form = {}
    return state | {FORM: {"version": 2, **form}}


def _parameter(state: dict[str, Any]) -> dict[str, Any]:
    names = "shape", "trainable", "_spread", "_value", "_draft"
    return {name.lstrip("_"): state.pop(name) for name in names} | {"is_assigned": False}


def _network(state: dict[str, Any]) -> dict[str, Any]:
    layers, loss, training = state.pop("layers"), state.pop("loss"), state.pop("_state")
    settings = {name: state.pop(f"_{name}") for name in ("dtype", "precision", "compiled")}
    place = {name: state.pop(f"_{name}") for name in ("device", "device_is_auto")}
    for name in ("_was_loaded", "_settings", "_is_training"):
        state.pop(name, None)
    training.clock = Clock(**upgraded_clock(vars(training.clock)))
    ownership.set_to_predict(layers)
    contents = model_file.Contents(layers, loss, training, **settings)
    return model_file.pickled_form(contents) | place | {"is_seeded": False}
