"""A trained network in use: predicting, saving, loading, and the first answer of a new process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpnn
from xpnn.backend.threads import thread_limit
from xpnn.bench.interfaces.case import Case, Job
from xpnn.io import disk

Widths = tuple[int, ...]

_SMALL, _DIGITS, _WIDE = (8, 64, 64, 1), (784, 100, 10), (784, 1024, 1024, 10)
_TRIAL_SECONDS = 0.05


class _Subject(NamedTuple):
    """The same on both sides. Its weights are random, which costs the same as trained ones."""

    net: xpnn.Network
    x: np.ndarray
    scratch: tempfile.TemporaryDirectory[str]

    @classmethod
    def of(cls, widths: Widths, rows: int) -> "_Subject":
        random, layers = np.random.default_rng(0), list[xpnn.BaseLayer]()
        for sizes in pairwise(widths):
            layers += [xpnn.FCLayer(*sizes), xpnn.ActivationLayer("relu")]
            layers[-2].bias = random.normal(size=sizes[1])
        x = random.normal(size=(rows, widths[0])).astype(np.float32)
        net = xpnn.Network(layers[:-1], device="cpu", seed=0)
        return cls(net, x, tempfile.TemporaryDirectory())

    def path(self, name: str) -> str:
        return os.path.join(self.scratch.name, name)

    def job(self, call: Callable[[], Any], answer: Callable[[], Any], repeats: int) -> Job:
        return Job(call, lambda: self._agreement(np.asarray(answer())), repeats)

    def _agreement(self, output: np.ndarray) -> float:
        """1 less the relative error against plain NumPy in float64."""
        exact = self.x.astype(np.float64)
        for index, layer in enumerate(self.net.layers[::2]):
            exact = (np.maximum(exact, 0) if index else exact) @ layer.weights + layer.bias
        return float(1 - np.linalg.norm(output - exact) / np.linalg.norm(exact))


def _time_a_call(call: Callable[[], Any]) -> float:
    times = [time.perf_counter()]
    while len(times) < 5 or times[-1] - times[0] < _TRIAL_SECONDS:
        call()
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def _session_call(path: str, x: np.ndarray, threads: int, level: str) -> Callable[[], Any]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, ["output"], {"input": x})


def _predict(is_peer: bool, folder: Path | None, widths: Widths, rows: int) -> Job:
    """ONNX Runtime keeps the fastest of its thread counts and levels of optimisation."""
    subject, repeats = _Subject.of(widths, rows), 5000 if rows == 1 else 20
    if not is_peer:
        ours = partial(subject.net.predict, subject.x)
        return subject.job(ours, ours, repeats)
    subject.net.export_onnx(path := subject.path("net.onnx"))
    make = partial(_session_call, path, subject.x)
    choices = product({1, thread_limit()}, ("BASIC", "ALL"))
    call = make(*min(choices, key=lambda choice: _time_a_call(make(*choice))))
    return subject.job(call, lambda: call()[0], repeats)


def _in_torch(net: xpnn.Network) -> Any:
    import torch

    modules = []
    for layer in net.layers[::2]:
        linear = torch.nn.Linear(layer.in_size, layer.out_size)
        linear.weight.data = torch.tensor(layer.weights.T.copy())
        linear.bias.data = torch.tensor(layer.bias)
        modules += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1])


def _save_safely(state: Any, path: str) -> None:
    """What it takes for PyTorch's file to survive a crash, as xpnn's does."""
    import torch

    with open(f"{path}.partial", "wb") as file:
        torch.save(state, file)
        file.flush()
        disk.sync(file.fileno())
    disk.rename(file.name, path)
    disk.sync_folder_of(path)


def _file(is_peer: bool, folder: Path | None, widths: Widths, action: str) -> Job:
    """PyTorch loads into a model that is already built. xpnn's save always waits for the disk."""
    subject = _Subject.of(widths, 8)
    path = subject.path("net")
    if not is_peer:
        ours: Any = {
            "save": partial(subject.net.save, path),
            "save-synced": partial(subject.net.save, path),
            "load": partial(xpnn.load, path, "cpu"),
        }
        subject.net.save(path)
        return subject.job(ours[action], lambda: xpnn.load(path, "cpu").predict(subject.x), 20)
    import torch

    model = _in_torch(subject.net)
    theirs = {
        "save": lambda: torch.save(model.state_dict(), path),
        "save-synced": lambda: _save_safely(model.state_dict(), path),
        "load": lambda: model.load_state_dict(torch.load(path, weights_only=True)),
    }

    def answer() -> np.ndarray:
        theirs["load"]()
        return model(torch.tensor(subject.x)).numpy(force=True)

    theirs["save"]()
    return subject.job(theirs[action], answer, 20)


_OUR_SCRIPT = "import xpnn; y = xpnn.load('net', 'cpu').predict(x)"
_THEIR_SCRIPT = (
    "import onnxruntime; y = onnxruntime.InferenceSession('net').run(None, {'input': x})[0]"
)


def _first_answer(is_peer: bool, folder: Path | None, has_kernels: bool) -> Job:
    subject = _Subject.of(_DIGITS, 1)
    (subject.net.export_onnx if is_peer else subject.net.save)(subject.path("net"))
    np.save(subject.path("x.npy"), subject.x)
    if is_peer:
        import onnxruntime  # noqa: F401  so that the case is skipped without it
    else:
        subject.net.predict(subject.x)  # fills the usual cache
    script = _THEIR_SCRIPT if is_peer else _OUR_SCRIPT
    script = f"import numpy; x = numpy.load('x.npy'); {script}; numpy.save('y.npy', y)"

    # Both sides get bytecode, as any installed package has, even if this checkout is to have none.
    usual = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": subject.path("pyc")}

    def call() -> None:
        with tempfile.TemporaryDirectory() as empty:
            environment = usual | ({} if has_kernels else {"NUMBA_CACHE_DIR": empty})
            command = [sys.executable, "-c", script]
            subprocess.run(command, cwd=subject.scratch.name, env=environment, check=True)

    return subject.job(call, lambda: np.load(subject.path("y.npy")), 1)


def _label(widths: Widths) -> str:
    return "-".join(map(str, widths))


CASES = [
    *(
        Case(
            f"serve-{kind}-{widths[0]}",
            f"Network.predict, {_label(widths)}, {rows:,} x {widths[0]}",
            "onnxruntime",
            partial(_predict, widths=widths, rows=rows),
        )
        for (kind, rows), widths in product((("row", 1), ("table", 10_000)), (_SMALL, _DIGITS))
    ),
    *(
        Case(
            f"{action}-{size}",
            f"the weights of {_label(widths)}{note}",
            "torch",
            partial(_file, widths=widths, action=action),
        )
        for action, note in (
            ("save", "; only xpnn waits for the disk"),
            ("save-synced", "; the peer also syncs a draft and renames it"),
            ("load", ""),
        )
        for size, widths in (("small", _DIGITS), ("wide", _WIDE))
    ),
    *(
        Case(
            f"start-{name}",
            f"a new process loads {_label(_DIGITS)} and predicts a row, {cache} kernel cache",
            "onnxruntime",
            partial(_first_answer, has_kernels=name == "warm"),
        )
        for name, cache in (("cold", "empty"), ("warm", "full"))
    ),
]
