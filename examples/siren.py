"""A SIREN, whose activations are sines, holds a photograph that a ReLU network can only blur."""

from itertools import pairwise

import numpy as np
from common import Example, dense
from sklearn.datasets import load_sample_image

import xpnn

WIDTHS, FREQUENCY = [2, 64, 64, 64, 3], 30


class Sine(xpnn.BaseLayer):
    def __init__(self, inputs, outputs, limit, random):
        self.add_parameter("weights", random.uniform(-limit, limit, (inputs, outputs)))
        self.add_parameter("bias", random.uniform(-1, 1, outputs) / np.sqrt(inputs))

    def forward(self, x):
        return np.sin(FREQUENCY * (x @ self.weights + self.bias))


example = Example(__doc__)
photo = load_sample_image("flower.jpg")[20:404, 120:504] / 255
photo = photo.reshape(64, 6, 64, 6, 3).mean(axis=(1, 3))
places, colours = np.mgrid[-1:1:64j, -1:1:64j].reshape(2, -1).T, photo.reshape(-1, 3)

# The paper's first weights: each later sine then sees the same spread of inputs.
random = np.random.default_rng(0)
sines = [
    Sine(inputs, outputs, 1 / inputs if inputs == 2 else np.sqrt(6 / inputs) / FREQUENCY, random)
    for inputs, outputs in pairwise(WIDTHS[:-1])
]
stacks = {"SIREN": [*sines, xpnn.FCLayer(64, 3).scale_weights(0.1)], "ReLU": dense(WIDTHS, "relu")}

first, *others = example.axes(3)
first.imshow(photo)
first.set_title("The photograph")
epochs = 60 if example.small else 500
for (name, layers), rate, ax in zip(stacks.items(), (1e-3, 1e-2), others, strict=True):
    net = xpnn.Network(layers, loss="mse", seed=0)
    optimizer = xpnn.Adam(xpnn.CosineDecay(rate, steps=16 * epochs))
    net.fit(places, colours, epochs, batch_size=256, optimizer=optimizer, verbose=False)
    print(f"PSNR of {name}, in dB: {-10 * np.log10(net.evaluate(places, colours)):.1f}")
    ax.imshow(net.predict(places).reshape(photo.shape).clip(0, 1))
    ax.set_title(name)
example.save()
