"""Train a transformer to guess the next byte of tinyshakespeare.txt, on a GPU or the CPU."""

import sys
from pathlib import Path

import numpy as np
from train_common import parse_options, train

import xpnn

LENGTH, WIDTH, HEADS, BLOCKS = 64, 128, 4, 4

options = parse_options(__doc__, epochs=10, batch_size=64)
path = Path(options.data or "", "tinyshakespeare.txt")
if not path.exists():
    sys.exit(f"There is no {path}; any text file of that name will do.")
alphabet, tokens = np.unique(np.fromfile(path, np.uint8), return_inverse=True)
lines = tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
known, unseen = np.split(lines, [len(lines) * 9 // 10])

layers = [xpnn.Embedding(len(alphabet), WIDTH), xpnn.PositionEmbedding(LENGTH, WIDTH)]
for _ in range(BLOCKS):
    attend = [xpnn.MultiHeadAttention(WIDTH, HEADS, causal=True)]
    mix = [
        xpnn.FCLayer(WIDTH, 4 * WIDTH),
        xpnn.ActivationLayer("gelu"),
        xpnn.FCLayer(4 * WIDTH, WIDTH),
    ]
    layers += [xpnn.Residual([xpnn.LayerNorm(WIDTH), *part]) for part in (attend, mix)]
layers += [xpnn.LayerNorm(WIDTH), xpnn.FCLayer(WIDTH, len(alphabet))]

optimizer = xpnn.AdamW(2e-3, clip_norm=1.0)
train(options, layers, optimizer, known[:, :-1], known[:, 1:], unseen[:, :-1], unseen[:, 1:])
