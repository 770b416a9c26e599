"""A network whose `fit` is shared among the ranks."""

import inspect
import threading
from collections.abc import Iterable
from numbers import Real
from typing import Any

from threadpoolctl import threadpool_limits

import xpnn
from xpnn.backend.arrays import Array
from xpnn.backend.devices import may_have_gpu, resolve_device
from xpnn.callbacks import Checkpoint, EarlyStopping
from xpnn.data.columns import Columns
from xpnn.data.feeds import Feed
from xpnn.data.streams import is_list_of_batches
from xpnn.distributed import devices, feeds
from xpnn.distributed.callbacks import require_same_answers
from xpnn.distributed.job import job, place, require_rank
from xpnn.errors import DeviceError, DivergenceError
from xpnn.io.atomic import PathLike
from xpnn.layers.base import BaseLayer
from xpnn.loading import load_as
from xpnn.optimizers import Optimizer, resolve_optimizer
from xpnn.runtime.auto import Demand
from xpnn.runtime.calls import Calls
from xpnn.runtime.model import Model
from xpnn.training.callback import resolve_callbacks
from xpnn.training.history import History

_FIT = inspect.signature(xpnn.Network.fit)

# MPI matches the ranks' calls by their order alone.
_one_at_a_time = threading.Lock()


class Network(xpnn.Network):
    """As `xpnn.Network`, but every rank calls `fit`, and takes a part of each batch.

    The ranks pass the same data, or with `sharded=True` rows of their own. `batch_size` counts the
    rows of all ranks together. Each `fit` starts from rank 0's weights and seed, and ends with the
    same network on every rank. All other methods involve one rank alone.
    """

    _SETTINGS = (*xpnn.Network._SETTINGS, "sharded")
    _internals = (*xpnn.Network._internals, "_settings", "_is_training")
    _settings: dict[str, Any] | None = None
    _is_training = False

    def __init__(
        self,
        layers: Iterable[BaseLayer] = (),
        loss: Any = None,
        *,
        device: str = "auto",
        sharded: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(layers, loss, device=devices.opened(device), **options)
        self.sharded = sharded

    def to(self, device: str) -> "Network":
        super().to(devices.opened(device))
        return self

    def _card(self) -> str:
        return resolve_device(devices.opened("cuda"))

    def _move_for(self, demand: Demand) -> Calls | None:
        """At the start of a fit, the ranks settle together on cards or on their CPUs."""
        if self._settings is None:
            return super()._move_for(demand)
        is_auto, wants_gpu, device = self._device_is_auto, self._device != "cpu", self._device
        if is_auto and may_have_gpu():
            wants_gpu = self._auto.wants_gpu(self._current_runner().model, demand)
            device = devices.own_card()
        notes = self._notes((is_auto, wants_gpu, devices.offer(device)))
        autos, wishes, offers = zip(*notes, strict=True)
        all_have_cards = all(offer.card for offer in offers)
        obstacle = devices.obstacle(list(offers)) if all_have_cards else None
        if obstacle and not all(autos):
            self._settings = None  # every rank knows
            raise DeviceError(obstacle)
        to_gpu = any(wishes) and all_have_cards and not obstacle
        if is_auto and to_gpu != (self._device != "cpu"):
            self._moved(to_gpu)
        if not all(self._notes(self._device != "cpu")) and is_auto and self._device != "cpu":
            self._moved(to_gpu=False)  # another rank's card is full
        return self._current_calls()

    def _notes(self, own: Any) -> list[Any]:
        """Every rank's. One that has failed sends its error instead, which ends the exchanges."""
        settings, self._settings = self._settings, None
        notes = job().gather(own)
        for rank, failure in enumerate(notes):
            if isinstance(failure, str):
                raise RuntimeError(f"rank {rank} could not begin this fit: {failure}")
        self._settings = settings
        return notes

    def fit(self, *arguments: Any, **keywords: Any) -> History:
        """Takes the arguments of `xpnn.Network.fit`."""
        call = _FIT.bind(self, *arguments, **keywords)
        if place().size == 1:
            return xpnn.Network.fit(*call.args, **call.kwargs)
        require_rank()
        call.apply_defaults()
        if not _one_at_a_time.acquire(blocking=False):
            raise RuntimeError("a rank can be in only one distributed fit at a time")
        try:
            seeds = job().roll_call(self._state.seed)
            if None in seeds:
                raise RuntimeError(f"rank {seeds.index(None)} has exited, and cannot join this fit")
            self._state.seed = seeds[0]
            return self._fit_together(call)
        finally:
            self._settings, self._is_training = None, False
            _one_at_a_time.release()

    def _fit_together(self, call: inspect.BoundArguments) -> History:
        """An error is raised if every rank can be told of it, and else it ends the job."""
        given = call.arguments
        self._settings = {}
        try:
            metrics = given["metrics"]
            given["metrics"] = [metrics] if isinstance(metrics, str) else list(metrics)
            given["callbacks"] = [*resolve_callbacks(given["callbacks"]), require_same_answers]
            self._settings = _compared(given, self.optimizer)
            if self.sharded and (given["sample_weight"] is not None or _has_weights(given)):
                raise ValueError("sample weights need the same data on each rank, not sharded=True")
            given["verbose"] = given["verbose"] and job().rank == 0
            with threadpool_limits(job().threads(), "blas"):
                history = xpnn.Network.fit(*call.args, **call.kwargs)
            job().gather(None)  # the last checkpoint is on disk before any rank goes on
            return history
        except BaseException as error:
            if self._settings is not None:
                job().gather(f"{type(error).__name__}: {error}")
            elif self._is_training and not isinstance(error, DivergenceError):
                job().abort(error)
            raise

    @property
    def _writes_checkpoints(self) -> bool:  # type: ignore[override]
        return not self._is_training or job().rank == 0

    def _as_on_first_rank(self, value: Any) -> Any:
        return job().gather(value)[0] if self._is_training else value

    def _shared_arrays(self, model: Model) -> list[Array]:
        slots = (array for arrays in self._state.slots.values() for array in arrays)
        return [*(parameter.value for parameter in model.parameters), *slots]

    def _hold_out(
        self, model: Model, columns: Columns, data: Feed, validation: Any
    ) -> tuple[Feed, Feed | None]:
        """The last of `fit`'s checks, so this is where the ranks compare notes."""
        data, held_out = super()._hold_out(model, columns, data, validation)
        if self._settings is None:
            return data, held_out
        arrays, clock = self._shared_arrays(model), self._state.clock
        settings = self._settings | {
            "sharded": self.sharded,
            "the columns": columns,
            "validation": held_out is not None,
            "kind of device": model.device.partition(":")[0],
            "steps already done": clock.steps,
            "layers and optimizer state": [(array.shape, array.dtype.name) for array in arrays],
            "the frozen parameters": [p not in model.changing for p in model.parameters],
        }
        note = settings, feeds.outline(data, self.sharded), feeds.outline(held_out, self.sharded)
        all_settings, training, validating = zip(*self._notes(note), strict=True)
        self._settings = None
        _require_alike(all_settings)
        data = feeds.shared(data, training, self.sharded)
        held_out = held_out and feeds.shared(held_out, validating, self.sharded)
        self._is_training = True
        for array in arrays:
            job().copy_from_first(array)
        return data, held_out


def _compared(given: dict[str, Any], last: Optimizer) -> dict[str, Any]:
    """The arguments of `fit` that would put the ranks out of step if they differed."""
    optimizer = resolve_optimizer(last if given["optimizer"] is None else given["optimizer"])
    numbers = {name: value for name, value in vars(optimizer).items() if isinstance(value, Real)}
    hooks = given["callbacks"]
    checkpoints = [hook for hook in hooks if isinstance(hook, Checkpoint)]
    return {name: given[name] for name in ("epochs", "until_epoch", "batch_size", "shuffle")} | {
        "the optimizer": (type(optimizer).__name__, numbers),
        "the number of metrics": len(given["metrics"]),
        "early stopping": [hook.patience for hook in hooks if isinstance(hook, EarlyStopping)],
        "checkpoints (pass them on all ranks; only rank 0 writes)": [
            (checkpoint.every_steps, checkpoint.every_seconds) for checkpoint in checkpoints
        ],
    }


def _has_weights(given: dict[str, Any]) -> bool:
    validation = given["validation"]
    is_triple = isinstance(validation, tuple | list) and len(validation) == 3
    return is_triple and validation[2] is not None and not is_list_of_batches(validation)


def _require_alike(settings: tuple[dict[str, Any], ...]) -> None:
    for rank, own in enumerate(settings):
        for name, first in settings[0].items():
            if own[name] != first:
                raise ValueError(
                    f"the ranks must agree on {name}, but rank 0 has {first} and rank {rank} has "
                    f"{own[name]}"
                )


def load(path: PathLike, device: str = "auto", *, sharded: bool = False, **options: Any) -> Network:
    """As `xpnn.load`, for a network to go on training together. Every rank reads the file."""
    net = load_as(Network, path, devices.opened(device), **options)
    if not isinstance(net, Network):
        raise TypeError(f"ranks train a Network together, not a {type(net).__name__}")
    net.sharded = sharded
    return net
