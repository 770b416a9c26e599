"""Recurrent networks on sequences of many lengths, padded or a token at a time."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpnn
from xpnn import GRU, LSTM
from xpnn.bench.interfaces import tuned
from xpnn.bench.interfaces.case import Case, Job, Rival

TOKENS, WIDTH, RATE, WRITTEN = 100, 64, 1e-3, 200


class Model(NamedTuple):
    """An embedding, a recurrent layer, and a dense layer that gives a class for the sequence."""

    description: str
    lengths: Sequence[int]
    """Of each batch."""
    kind: Any = LSTM
    size: int = 64
    bidirectional: bool = False
    is_padded: bool = False
    batch: int = 32

    def layers(self, last_only: bool = True) -> list[Any]:
        return [
            xpnn.Embedding(TOKENS, WIDTH, 0 if self.is_padded else None),
            self.kind(WIDTH, self.size, last_only, self.bidirectional),
            xpnn.FCLayer(self.size * (1 + self.bidirectional), TOKENS),
        ]

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The class is a sequence's last token."""
        random, batches = np.random.default_rng(0), []
        for length in self.lengths:
            x = random.integers(1, TOKENS, (self.batch, length))
            used = random.integers(1 if self.is_padded else length, length + 1, self.batch)
            x[np.arange(length) >= used[:, None]] = 0
            batches.append((x, x[np.arange(self.batch), used - 1]))
        return batches


_TEN = [64] * 10
MODELS = {
    "one-length": Model("40 batches of 40 steps", [40] * 40),
    "40-lengths": Model("40 batches of 20 to 59 steps", range(20, 60)),
    "gru": Model("a GRU of 128", _TEN, GRU, 128),
    "lstm-both-ways": Model("a bidirectional LSTM of 128", _TEN, LSTM, 128, True),
    "gru-both-ways": Model("a bidirectional GRU of 128", _TEN, GRU, 128, True),
    "padded": Model("a bidirectional LSTM on batches half padded", _TEN, LSTM, 128, True, True),
}
LONG = Model("a new network's first batch, of 4,000 steps", [4000], batch=8)


def _network(layers: list[Any]) -> xpnn.Network:
    return xpnn.Network(layers, "cross_entropy", seed=0, device="cpu")


def _trainer(is_peer: bool, model: Model, batches: list[Any], library: str) -> Callable[[], float]:
    """Both sides start from the same weights. It runs an epoch, and gives its mean loss."""
    net, optimizer = _network(model.layers()), xpnn.Adam(RATE)
    if not is_peer:
        return lambda: net.fit(batches, epochs=1, optimizer=optimizer, verbose=False).loss[-1]
    return importlib.import_module(f"{__package__}.sequence_{library}").trainer(
        net.layers, batches, RATE
    )


def _training(
    is_peer: bool, folder: Path | None, model: Model, is_first: bool = False, library: str = "torch"
) -> Job:
    make, losses = partial(_trainer, is_peer, model, model.batches(), library), list[float]()
    epoch = (lambda: make()()) if is_first else make()
    return Job(lambda: losses.append(epoch()), lambda: losses[-1])


def _writing(is_peer: bool, folder: Path | None, kind: Any, count: int = WRITTEN) -> Job:
    """Each token is the likeliest after those before it. The score is their mean."""
    net, tokens = _network(Model("", (), kind, 128).layers(last_only=False)), list[int]()

    def start() -> Callable[[int], int]:
        state = xpnn.State()
        return lambda token: int(net.predict(np.array([[token]]), state=state).argmax())

    if is_peer:
        from xpnn.bench.interfaces.sequence_torch import writer

        start = writer(net.layers)

    def write() -> None:
        following, tokens[:] = start(), [1]
        for _ in range(count):
            tokens.append(following(tokens[-1]))

    return Job(write, lambda: float(np.mean(tokens)))


# PyTorch has no fused GRU on the CPU, and no fused LSTM for packed batches.
_RIVALS = (
    Rival("torch", "torch"),
    *(
        Rival(one.name, "jax", {"library": "jax"}, one.environment)
        for one in tuned.rivals(*tuned.JAX)
    ),
)

CASES = [
    *(
        Case(f"sequences-{name}", model.description, _RIVALS, partial(_training, model=model))
        for name, model in MODELS.items()
    ),
    Case(
        "sequences-long", LONG.description, "torch", partial(_training, model=LONG, is_first=True)
    ),
    *(
        Case(
            f"sequences-write-{kind.__name__.lower()}",
            f"{WRITTEN} tokens, one at a time, from a state",
            "torch",
            partial(_writing, kind=kind),
        )
        for kind in (LSTM, GRU)
    ),
]
