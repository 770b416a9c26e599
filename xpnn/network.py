"""The network: layers in a row, with a loss. `runtime/` and `training/` do its work."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from xpnn.backend.arrays import Shape
from xpnn.backend.devices import cpu_rounds, is_usable, may_have_gpu, starting_device, working_on
from xpnn.checks import is_built_in, named, require_setting, whole_number
from xpnn.data.columns import Columns
from xpnn.data.feeds import Feed
from xpnn.errors import DeviceError
from xpnn.io.atomic import Bytes, PathLike, write_atomically
from xpnn.io.migration import retired  # noqa: F401  (the classes that old pickles name)
from xpnn.io.model_file import Contents, pickled_form, serialise, unpickled
from xpnn.io.vocabulary import require_few_layers
from xpnn.layers.base import BaseLayer
from xpnn.losses import Loss, LossFunction, resolve_loss
from xpnn.metrics import MetricFunction, resolve_metric
from xpnn.optimizers import SGD, Optimizer, Rate, resolve_optimizer
from xpnn.parameter import DTYPES
from xpnn.runtime import forks, ownership, reading
from xpnn.runtime.auto import AutoDevice, Demand
from xpnn.runtime.calls import Calls, finite_loss
from xpnn.runtime.carrying import State
from xpnn.runtime.model import Model, calls_python
from xpnn.runtime.runner import Runner
from xpnn.runtime.state import Stream, TrainingState, move
from xpnn.stored import Stored
from xpnn.summary import summarise
from xpnn.tracing.tape import active, refusal
from xpnn.training.callback import Callback, EpochFunction, resolve_callbacks
from xpnn.training.history import History
from xpnn.training.loop import Fit
from xpnn.training.snapshots import Weights

_EPOCHS = 10
_PRECISIONS = {name: name for name in ("full", "tf32", "bfloat16")}


class Network(Stored):
    """Layers applied in order, and the loss to train them by.

    `seed` decides the first weights, the shuffling and the dropout. `compiled=False` runs every
    operation's reference form in NumPy or CuPy, for reading along in a debugger.

    `device="auto"` starts on the CPU, moves to a GPU for work that repays it, and comes back for
    work that does not. It stays on the CPU if the network holds a `backward` or a derivative of the
    user's, which may be written for NumPy alone.
    """

    _SETTINGS: tuple[str, ...] = ("layers", "loss", "columns")
    _internals: ClassVar[tuple[str, ...]] = (
        *("layers", "loss", "columns", "_state", "_dtype", "_precision", "_compiled"),
        *("_device", "_device_is_auto", "_is_seeded", "_was_loaded"),
        *("_auto", "_roster", "_calls", "_fitting", "_fit"),
    )

    def __init__(
        self,
        layers: Iterable[BaseLayer] = (),
        loss: str | LossFunction | Loss | None = None,
        *,
        device: str = "auto",
        dtype: DTypeLike = "float32",
        precision: str = "full",
        seed: int | None = None,
        compiled: bool = True,
    ) -> None:
        self._device, self._device_is_auto = starting_device(device), device == "auto"
        self._dtype = named("dtype", getattr(dtype, "__name__", str(dtype)), DTYPES)
        self._precision = named("precision", precision, _PRECISIONS)
        self._compiled = compiled
        self.layers, self.columns = list(layers), Columns()
        """The names that a table's columns are matched to."""
        self._is_seeded = seed is not None
        seed = int.from_bytes(os.urandom(8)) >> 1 if seed is None else seed
        self._state = TrainingState(whole_number("seed", seed, least=0))
        self._start_afresh(was_loaded=False)
        self.loss = None if loss is None else resolve_loss(loss)
        self._join_layers()
        on_cpu = self._device == "cpu" and not (device == "auto" and may_have_gpu())
        if precision != "full" and not (
            cpu_rounds(precision, self._dtype) if on_cpu else self._dtype == np.float32
        ):
            path = "this CPU" if self._dtype == np.float32 else self._dtype
            warnings.warn(f"{path} has no {precision}; using full {self._dtype}", stacklevel=2)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and is_built_in(self) and not hasattr(type(self), name):
            require_setting(self, name, self._SETTINGS)
        super().__setattr__(name, value)

    def _start_afresh(self, was_loaded: bool) -> None:
        """Set up all that is not saved. A loaded network's first answers wait for no compiler."""
        self._was_loaded, self._roster = was_loaded, ownership.Roster()
        self._auto = AutoDevice()
        self._calls: Calls | None = None
        self._fitting = threading.Lock()
        self._fit: Fit | None = None

    def _contents(self) -> Contents:
        settings = self._dtype, self._precision, self._compiled
        return Contents(self.layers, self.loss, self._state, *settings, self.columns)

    @classmethod
    def _from_file(cls, contents: Contents, device: str) -> "Network":
        settings = {name: vars(contents)[name] for name in ("dtype", "precision", "compiled")}
        net = cls(
            contents.layers, contents.loss, device=device, seed=contents.state.seed, **settings
        )
        net._state, net.columns = contents.state, contents.columns
        net._start_afresh(was_loaded=True)
        net._settle_on(net._device, net._device_is_auto)
        return net

    def _describe(self) -> dict[str, Any]:
        place = {"device": self._device, "device_is_auto": self._device_is_auto}
        with working_on(self._device):
            return pickled_form(self._contents()) | place | {"is_seeded": self._is_seeded}

    def _restore(self, form: dict[str, Any]) -> None:
        contents = unpickled(form)
        self.layers, self.loss, self.columns = contents.layers, contents.loss, contents.columns
        self._state, self._dtype = contents.state, contents.dtype
        self._precision, self._compiled = contents.precision, contents.compiled
        # Its arrays come on the host, and go back to the GPU on first use, if there is one here.
        goes_back = not form["device_is_auto"] and is_usable(form["device"])
        self._device = form["device"] if goes_back else "cpu"
        self._device_is_auto, self._is_seeded = form["device_is_auto"], form["is_seeded"]
        self._start_afresh(was_loaded=True)
        ownership.claim(self, form["parameters"])

    @property
    def device(self) -> str:
        """Where the weights are. `to` moves them."""
        return self._device

    @property
    def dtype(self) -> np.dtype:
        """Of the weights and of all arithmetic: float32 or float64."""
        return self._dtype

    @property
    def optimizer(self) -> Optimizer:
        """The one that the last `fit` used, and the next will unless it is given another."""
        return self._state.optimizer

    @property
    def epochs_done(self) -> int:
        """How many epochs it has finished, over all calls of `fit`."""
        return self._state.clock.epochs

    @property
    def steps_done(self) -> int:
        """How many updates it has made, over all calls of `fit` and `step`."""
        return self._state.clock.steps

    def to(self, device: str) -> "Network":
        """Move the weights and the optimizer's state. Training goes on there as it would have."""
        target = starting_device(device)
        if self._fitting.locked():
            raise RuntimeError("a network cannot change its device in the middle of fit")
        self._join_layers()
        self._settle_on(target, device == "auto")
        self._calls = None
        return self

    def _settle_on(self, device: str, is_auto: bool) -> None:
        if is_auto and calls_python(self.layers, self.loss):
            device = "cpu"
        with working_on(device):
            move(self.layers, self._state, device)
        self._device, self._device_is_auto = device, is_auto

    def add_layer(self, layer: BaseLayer) -> None:
        """Put a layer after the last one."""
        if self._roster.layers != self.layers:
            self._join_layers()
        self._roster.admit(self, [layer], self._state, self._is_seeded)
        self.layers.append(layer)
        if self._device_is_auto and self._device != "cpu" and calls_python([layer], None):
            self._settle_on("cpu", is_auto=True)
        with working_on(self._device):
            move([layer], None, self._device)

    def set_loss(self, loss: str | LossFunction, loss_deriv: LossFunction | None = None) -> None:
        """A name; or `loss(y, outputs)` in NumPy, traced unless you give its derivative."""
        self.loss = resolve_loss(loss, loss_deriv)

    def _join_layers(self) -> None:
        self._roster = ownership.Roster()
        self._roster.admit(self, self.layers, self._state, self._is_seeded)
        self._settle_on(self._device, self._device_is_auto)

    def _current_calls(self) -> Calls:
        """Recorded steps are dropped once the layers, their arrays or the loss have changed."""
        calls = self._calls
        if calls is not None and calls.runner.model.describes(self.layers, self.loss):
            return calls
        with forks.setting_up:
            if self._calls is not calls:  # another thread got here first
                return self._current_calls()
            if not self.layers:
                raise ValueError("the network has no layers; call add_layer first")
            self._join_layers()
            self.loss = None if self.loss is None else resolve_loss(self.loss)
            model = Model(self.layers, self.loss, self._dtype, self._device, self._precision)
            runner = Runner(model, self._state, self._compiled, self._was_loaded)
            calls = self._calls = Calls(runner)
        return calls

    def _move_for(self, demand: Demand) -> Calls | None:
        """An "auto" network goes where this work is best done. Returns its calls if it moved."""
        if not (self._device_is_auto and may_have_gpu()) or self._must_wait(demand):
            return None
        wants_gpu = self._auto.wants_gpu(self._current_runner().model, demand)
        if wants_gpu == (self._device != "cpu"):
            return None
        with forks.setting_up:
            return None if self._must_wait(demand) else self._moved(wants_gpu)

    def _must_wait(self, demand: Demand) -> bool:
        """No prediction may move a network that is being trained."""
        return demand.batch_size is None and self._fitting.locked()

    def _moved(self, to_gpu: bool) -> Calls:
        """A card that is missing or full leaves it where it is."""
        with forks.setting_up, contextlib.suppress(DeviceError):
            self._settle_on(self._card() if to_gpu else "cpu", is_auto=True)
            self._calls = None
        return self._current_calls()

    def _current_runner(self) -> Runner:
        return self._current_calls().runner

    def _copy_weights(self) -> Weights:
        return Weights(self._current_runner().model)

    # `distributed.Network` overrides these four, and `_move_for`.

    _writes_checkpoints = True

    def _card(self) -> str:
        return starting_device("cuda")

    def _as_on_first_rank(self, value: Any) -> Any:
        return value

    def _hold_out(
        self, model: Model, columns: Columns, data: Feed, validation: Any
    ) -> tuple[Feed, Feed | None]:
        random = partial(self._state.random, Stream.VALIDATION)
        return reading.hold_out(model, columns.matched, data, validation, random)

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = _EPOCHS,
        batch_size: int = 32,
        *,
        until_epoch: int | None = None,
        optimizer: Optimizer | str | None = None,
        validation: Any = None,
        sample_weight: Any = None,
        shuffle: bool = True,
        metrics: Iterable[str | MetricFunction] = (),
        callbacks: Iterable[Callback | EpochFunction] | None = (),
        verbose: bool = True,
    ) -> History:
        """Train, going on from where the last call stopped.

        x and y are arrays, lists, DataFrames or tensors with a row a sample; or x alone is a
        PyTorch data set, or a DataLoader or other source of (x, y) batches. `validation` is more of
        the same, or a fraction of the rows. `metrics` are measured after each epoch, on both sets.

        An epoch that was cut short is finished first, and counts as one of `epochs`. Instead,
        `until_epoch` trains until `epochs_done` reaches it, so that a script can be run again.
        """
        epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
        if until_epoch is not None:
            until_epoch = whole_number("until_epoch", until_epoch)
            if epochs != _EPOCHS:
                raise ValueError("pass epochs or until_epoch, not both")
            epochs = max(until_epoch - self.epochs_done, 0)
        chosen = resolve_optimizer(self.optimizer if optimizer is None else optimizer)
        measures = dict(map(resolve_metric, [metrics] if isinstance(metrics, str) else metrics))
        if "loss" in measures:
            raise ValueError("a metric cannot be named 'loss'")
        hooks = resolve_callbacks(callbacks)
        with forks.setting_up:  # which another thread holds while it moves the weights
            if not self._fitting.acquire(blocking=False):
                raise RuntimeError("this network is already being trained by another call to fit")
        try:
            model = self._current_runner().model
            columns = replace(self.columns)
            with working_on(model.device):
                whole = reading.for_loss(model, columns.learning, x, y, sample_weight)
            # A run that is resumed is weighed whole, so that it goes on where it was begun.
            weighed = (until_epoch or epochs) if epochs > 0 else 0
            if calls := self._move_for(Demand(x, whole, batch_size, weighed)):
                model = calls.runner.model
            with working_on(model.device):
                whole = reading.on_device(model, whole, is_reused=True)
                if epochs > 1 or measures:
                    whole.require_rereading(f"{epochs} epochs" if epochs > 1 else "metrics")
                data, held_out = self._hold_out(model, columns, whole, validation)
                self._state.optimizer, self.columns = chosen, columns
                settings = epochs, until_epoch, batch_size, shuffle, measures, hooks, verbose
                self._fit = Fit(self, self._current_runner, data, held_out, *settings)
                return self._fit.run()
        finally:
            self._fit = None
            self._fitting.release()

    def train(
        self, x: Any, y: Any = None, epochs: int = 10, lr: Rate = 0.01, **options: Any
    ) -> History:
        """The textbook's loop: plain SGD, one sample a step, in order. Takes `fit`'s keywords."""
        options = {"batch_size": 1, "shuffle": False, **options}
        return self.fit(x, y, epochs, optimizer=SGD(lr), **options)

    def step(
        self,
        x: Any,
        y: Any = None,
        optimizer: Optimizer | str | None = None,
        *,
        state: State | None = None,
    ) -> float:
        """One update on this batch. Returns its loss, from before the update.

        It is for loops in which each batch depends on the last step, as in reinforcement learning
        or a GAN. `optimizer` is as in `fit`. Unlike `fit`, it cannot undo a step that diverges.
        With a `State`, the sequences go on from its last call.
        """
        if not self._fitting.acquire(blocking=False):
            raise RuntimeError("this network is already being trained by another call")
        try:
            own, calls = self._state, self._calls if state is None else None
            if optimizer is not None and optimizer is not own.optimizer:
                own.optimizer = resolve_optimizer(optimizer)
            loss = None if calls is None else calls.shortcuts.step(x, y, self.layers, self.loss)
            if loss is None:
                resolve_optimizer(own.optimizer)  # which checks any edits to it
                columns = replace(self.columns)
                loss = self._current_calls().step(self._move_for, columns.learning, x, y, state)
                self.columns = columns
            return finite_loss(loss)
        finally:
            self._fitting.release()

    def __call__(self, x: Any) -> Any:
        """`predict` on arrays, and a part of the computation inside a layer, a loss or `grad`.

        Another network that calls this one reads its weights as they stand, and does not train it.
        """
        if active.get() is None:
            return self.predict(x)
        from xpnn.layers.tracing import through_network

        return through_network(self, x)

    _watched_if_read = "epochs_done", "steps_done", "optimizer"

    def _watched(self) -> list[str]:
        """The attributes that a trace of it depends on."""
        return ["layers"]

    def predict(self, x: Any, training: bool = False, *, state: State | None = None) -> Any:
        """The last layer's output for each sample. It is on a GPU, as CuPy, if x is.

        With `training`, dropout and noise are on, as for an estimate of uncertainty. No running
        statistic moves. With a `State`, the sequences go on from its last call.
        """
        if active.get() is not None:
            if training or state is not None:
                given = "training=True" if training else "state=..."
                raise refusal(f"predict({given}) cannot be traced", "call its layers instead")
            return self(x)
        if not training and (calls := self._calls) is not None:
            if state is None:
                output = calls.shortcuts.predict(x, self.layers)
            else:
                output = calls.shortcuts.go_on(x, state, self.layers)
            if output is not None:
                return output
        return self._current_calls().predict(
            self._move_for, self.columns.matched, x, training, state
        )

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        metric: str | MetricFunction = "loss",
        sample_weight: Any = None,
    ) -> float:
        """The mean loss, or else "accuracy", "r2" or your own `metric(y, predictions)`."""
        match = self.columns.matched
        if metric != "loss":
            name, function = resolve_metric(metric)
            if sample_weight is not None:
                raise ValueError(f"sample_weight applies to the loss only, not to {name}")
            return self._current_calls().measure(self._move_for, match, x, y, function)
        calls = self._calls if sample_weight is None else None
        loss = None if calls is None else calls.shortcuts.loss(x, y, self.layers, self.loss)
        if loss is None:
            return self._current_calls().mean_loss(self._move_for, match, x, y, sample_weight)
        return loss

    def save(self, path: PathLike, *, training_state: bool = True) -> None:
        """Write one safetensors file, atomically, for `xpnn.load`.

        Without `training_state` it predicts the same, but training starts with a new optimizer.
        """
        write_atomically(path, *self._serialise(training_state))

    def _require_rest(self) -> None:
        if (fit := self._fit) is not None and not fit.is_between_steps:
            raise RuntimeError("the network is in the middle of fit; save it from a callback")

    def _serialise(self, training_state: bool = True, with_run: bool = False) -> list[Bytes]:
        self._require_rest()
        fit = self._fit
        run = fit.record() if fit is not None and with_run else self._state.run
        require_few_layers(self.layers)
        if self.layers:
            self._current_runner()  # gives any new layer its weights
        with working_on(self._device):
            return serialise(self._contents(), training_state, run)

    def export_onnx(
        self,
        path: PathLike,
        input_shape: Sequence[int | None] | None = None,
        *,
        with_state: bool = False,
    ) -> None:
        """Write `predict` as an ONNX model, from "input" to "output", or by a dict's keys.

        `input_shape` is one sample's, with None for a free size. By default it follows the data
        that the network has seen, or else its layers. The batch is of any size, unless the model
        works only on all of its rows at once.

        `with_state` adds what a `State` holds: inputs "state_0" and so on, which start as zeros
        with no "past" steps, and outputs "next_state_0" and so on, to pass to the next call.
        """
        from xpnn.io.onnx.export import to_onnx

        self._require_rest()
        model = self._current_runner().model
        with working_on(self._device):
            content = to_onnx(model, input_shape, with_state)
        write_atomically(path, content)

    def summary(self, input_shape: Shape | None = None) -> None:
        """Print the layers. `input_shape` is one sample's, where the first layer does not say."""
        shape = None if input_shape is None else tuple(input_shape)
        model = self._current_runner().model
        with working_on(self._device):
            print(summarise(model, shape, self._device))

    def __repr__(self) -> str:
        loss = None if self.loss is None else resolve_loss(self.loss).name
        return f"Network({self.layers!r}, loss={loss!r})"
