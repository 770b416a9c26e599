"""From a model file to the network or the estimator in it."""

from collections.abc import Iterable, Mapping
from typing import Any

from xpnn.backend.devices import starting_device
from xpnn.io import container, estimator_file, model_file
from xpnn.io.atomic import PathLike
from xpnn.io.decoding import by_name
from xpnn.network import Network


def load(
    path: PathLike, device: str = "auto", *, custom: Iterable[Any] | Mapping[str, Any] = ()
) -> Any:
    """The network or the estimator that `save` or `Checkpoint` wrote. No code is taken from it.

    `custom` lists your own layer classes and functions, or maps the file's names for them to them.
    A loss, optimizer or schedule of yours is needed only to go on training.
    """
    return load_as(Network, path, device, custom)


def load_as(kind: type[Network], path: PathLike, device: str, custom: Any = ()) -> Any:
    """A network is made of that class."""
    starting_device(device)  # a fault here is not the file's
    supplied = by_name(custom)
    with container.opened(path) as (description, tensors):
        if "estimator" in description:
            return estimator_file.restore(description, tensors, supplied, device)
        return kind._from_file(model_file.read(description, tensors, supplied), device)
