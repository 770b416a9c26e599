"""A text classifier on padded sequences: which of nine plays is a speech from?"""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
from common import Example

import xpnn

WORDS, LONGEST, WIDTH = 6000, 48, 32
PADDING, UNKNOWN = 0, 1
# The file runs its plays together. These are the first words of each.
PLAYS = {
    "Coriolanus": "Before we proceed any further",
    "Richard III": "Now is the winter of our discontent",
    "Richard II": "Old John of Gaunt",
    "Romeo and Juliet": "Gregory, o' my word",
    "Henry VI, part 3": "I wonder how the king escaped",
    "The Winter's Tale": "If you shall chance, Camillo",
    "Measure for Measure": "Escalus.",
    "The Taming of the Shrew": "I'll pheeze you",
    "The Tempest": "Boatswain!",
}

default = Path(os.environ.get("XPNN_DATA", ""), "tinyshakespeare.txt")
example = Example(__doc__, text=(default, "where tinyshakespeare.txt is"))
speeches, plays, openings, play = [], [], list(PLAYS.values()), -1
for paragraph in example.options.text.read_text(encoding="utf-8").split("\n\n"):
    speech = paragraph.strip().partition("\n")[2]  # the speaker's name would give it away
    play += play + 1 < len(PLAYS) and speech.startswith(openings[play + 1])
    if len(words := re.findall(r"[a-z']+", speech.lower())) >= 10:
        speeches.append(words[:LONGEST])
        plays.append(play)

test, train = np.split(np.random.default_rng(0).permutation(len(plays)), [len(plays) // 5])
commonest = Counter(word for row in train for word in speeches[row]).most_common(WORDS - 2)
token_of = {word: token for token, (word, _) in enumerate(commonest, 2)}
x, y = np.full((len(plays), LONGEST), PADDING), np.array(plays)
for row, words in zip(x, speeches, strict=True):
    row[: len(words)] = [token_of.get(word, UNKNOWN) for word in words]

net = xpnn.Network(
    [
        xpnn.Embedding(WORDS, WIDTH, padding=PADDING).scale_weights(0.05),
        xpnn.Dropout(0.5),
        xpnn.Residual(xpnn.GRU(WIDTH, WIDTH // 2, bidirectional=True)),
        xpnn.GlobalAvgPool(),
        xpnn.FCLayer(WIDTH, len(PLAYS)),
    ],
    loss="cross_entropy",
    seed=0,
)
epochs = 3 if example.small else 4
steps = epochs * len(train) // 32
history = net.fit(
    x[train],
    y[train],
    epochs,
    optimizer=xpnn.Adam(xpnn.CosineDecay(0.01, steps)),
    validation=(x[test], y[test]),
)
print(f"share of the commonest play: {np.bincount(y[test]).max() / len(test):.3f}")
print(f"test accuracy: {net.evaluate(x[test], y[test], metric='accuracy'):.3f}")
more_padding = np.pad(x[test], [(0, 0), (7, 9)], constant_values=PADDING)
change = np.abs(net.predict(more_padding) - net.predict(x[test])).max()
print(f"largest change from more padding: {change:.1e}")

xpnn.plot.learning_curves(history, ax=example.axes())
example.save()
