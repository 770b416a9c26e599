"""Small networks on padded tokens, with the token 0 for padding."""

import numpy as np

import xpnn
from tests.layers.twins import scrambled
from xpnn import GRU, LSTM, BatchNorm, Conv1D, FCLayer, GlobalAvgPool, Residual
from xpnn import MultiHeadAttention as Attention

WIDTH, TOKENS, CLASSES = 4, 7, 3
LENGTHS = 7, 4, 5, 3


class Gated(xpnn.BaseLayer):
    """Works on each step by itself, through several shapes."""

    def __init__(self):
        self.gate, self.norm = FCLayer(WIDTH, WIDTH), xpnn.LayerNorm(WIDTH)

    def forward(self, x):
        rows = self.norm(self.gate(x.reshape(-1, WIDTH))).reshape(x.shape)
        low, high = np.split(rows.transpose(0, 2, 1), 2, axis=1)
        return x * xpnn.sigmoid(np.concatenate([high, low], axis=1).swapaxes(1, 2))


class Chain(xpnn.BaseLayer):
    def __init__(self, *layers):
        self.layers = layers

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class OwnMean(xpnn.BaseLayer):
    def forward(self, x):
        counts = xpnn.mask_of(x)[:, :, None]
        return (x * counts).sum(axis=1) / counts.sum(axis=1)


class RunningSum(xpnn.BaseLayer):
    def forward(self, x):
        return np.cumsum(x, axis=1)

    def backward(self, error, lr):
        return np.cumsum(error[:, ::-1], axis=1)[:, ::-1]


def pooled(*layers):
    return [*layers, xpnn.ActivationLayer("tanh"), GlobalAvgPool()]


def conv(*settings):
    return Conv1D(WIDTH, WIDTH, *settings)


# Each gives (n, WIDTH), or that for every step.
BY_SEQUENCE = {
    "lstm": lambda: [LSTM(WIDTH, WIDTH, last_only=True)],
    "gru both ways": lambda: [GRU(WIDTH, WIDTH // 2, last_only=True, bidirectional=True)],
    "valid convolution": lambda: pooled(FCLayer(WIDTH, WIDTH), conv(3)),
    "full convolution": lambda: pooled(conv(2, 1, 2), conv(2, 1, 0, 2)),
    "strided convolution": lambda: pooled(FCLayer(WIDTH, WIDTH), conv(3, 2, 1)),
    "own mean": lambda: [LSTM(WIDTH, WIDTH), Gated(), OwnMean()],
    "traced convolution": lambda: [Chain(conv(3, 2), Gated()), GRU(WIDTH, WIDTH, last_only=True)],
}
BY_STEP = {
    "lstm both ways": lambda: [LSTM(WIDTH, WIDTH // 2, bidirectional=True)],
    "positions": lambda: [xpnn.PositionEmbedding(80, WIDTH), conv(4, 1, "same")],
    "attention": lambda: [Residual(Attention(WIDTH, 2)), Attention(WIDTH, 1, causal=True)],
    "residual": lambda: [Residual([conv(2, 1, "causal"), GRU(WIDTH, WIDTH)], BatchNorm(WIDTH))],
    "traced": lambda: [Gated(), Chain(Residual(GRU(WIDTH, WIDTH)), BatchNorm(WIDTH), Gated())],
}
MODELS = BY_SEQUENCE | BY_STEP
CAUSAL = {
    "recurrent": lambda: [LSTM(WIDTH, WIDTH), Residual(GRU(WIDTH, WIDTH))],
    "one layer twice": lambda: [GRU(WIDTH, WIDTH)] * 2,
    "attention": lambda: [xpnn.PositionEmbedding(50, WIDTH), Attention(WIDTH, 2, causal=True)],
    "convolution": lambda: [conv(3, 1, "causal", 2), BatchNorm(WIDTH), conv(1)],
    "traced": lambda: [Chain(xpnn.PositionEmbedding(50, WIDTH), Gated(), LSTM(WIDTH, WIDTH))],
}


def network(middle, padding=0, loss="cross_entropy", **options):
    layers = [xpnn.Embedding(TOKENS, WIDTH, padding), *middle, FCLayer(WIDTH, CLASSES)]
    return xpnn.Network(scrambled(layers), loss, seed=0, **{"device": "cpu"} | options)


def sequences(lengths=LENGTHS):
    random = np.random.default_rng(0)
    return [random.integers(1, TOKENS, length) for length in lengths]


def padded(rows, length, before=0.0, fill=0):
    """`before` is the share of each row's padding that comes first."""
    batch = np.full((len(rows), length), fill)
    for out, row in zip(batch, rows, strict=True):
        start = int(before * (length - len(row)))
        out[start : start + len(row)] = row
    return batch


def batch(name, length, before=0.0):
    """Tokens, and a class for each sequence or for each step."""
    x = padded(sequences(), length, before)
    return x, x % CLASSES if name in BY_STEP else np.arange(len(x)) % CLASSES
