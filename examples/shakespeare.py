"""A transformer that learns a text one character at a time, and then writes more of it."""

import os
from pathlib import Path

import numpy as np
from common import Example
from numpy.lib.stride_tricks import sliding_window_view

import xpnn
from xpnn import ActivationLayer, FCLayer, LayerNorm, MultiHeadAttention, Residual

LENGTH, WIDTH, BATCH = 64, 64, 32

default = Path(os.environ.get("XPNN_DATA", ""), "tinyshakespeare.txt")
example = Example(__doc__, text=(default, "a text file to learn from"))
text = example.options.text.read_text(encoding="utf-8")
alphabet, tokens = np.unique(list(text), return_inverse=True)
cut = len(tokens) * 9 // 10  # the last tenth is held out


def windows(tokens, stride):
    """Stretches of text, and the same stretches one character on. Both are views."""
    both = sliding_window_view(tokens, LENGTH + 1)[::stride]
    return both[:, :-1], both[:, 1:]


def block():
    feed_forward = [FCLayer(WIDTH, 4 * WIDTH), ActivationLayer("gelu"), FCLayer(4 * WIDTH, WIDTH)]
    return [
        Residual([LayerNorm(WIDTH), MultiHeadAttention(WIDTH, heads=4, causal=True)]),
        Residual([LayerNorm(WIDTH), *feed_forward]),
    ]


layers = [xpnn.Embedding(len(alphabet), WIDTH), xpnn.PositionEmbedding(LENGTH, WIDTH)]
layers += [*block(), *block(), LayerNorm(WIDTH), FCLayer(WIDTH, len(alphabet))]
net = xpnn.Network(layers, loss="cross_entropy", seed=0)

stride, epochs = (256, 2) if example.small else (25, 10)
x, y = windows(tokens[:cut], stride)
steps = epochs * len(x) // BATCH
optimizer = xpnn.AdamW(xpnn.CosineDecay(6e-3, steps, warmup=steps // 20), weight_decay=0.05)
held_out = windows(tokens[cut:], LENGTH)
history = net.fit(x, y, epochs, BATCH, optimizer=optimizer, validation=held_out)
print(f"held-out nats a character: {history.val_loss[-1]:.3f}")

random = np.random.default_rng(0)
written, seen = list(tokens[cut : cut + LENGTH]), LENGTH
for _ in range(400):
    if seen == LENGTH:  # it has run out of positions, so it starts again from the last half
        state, new, seen = xpnn.State(), written[-LENGTH // 2 :], 0
    logits = net.predict(np.array([new]), state=state)[0, -1]
    seen += len(new)
    new = [random.choice(len(alphabet), p=xpnn.softmax(logits.astype(float) / 0.8))]
    written += new
print("".join(alphabet[written[LENGTH:]]))

xpnn.plot.learning_curves(history, ax=example.axes())
example.save()
