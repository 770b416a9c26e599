"""A U-Net picks out the discs in noisy pictures, where squares are just as bright."""

import numpy as np
from common import Example

import xpnn
from xpnn import BatchNorm, Conv2D, MaxPool2D, Upsample2D

SIDE = 32


def pictures(count, random):
    """Each has two discs and two squares of about their area. The mask is of the discs."""
    centres = random.uniform(4, SIDE - 4, (2, count, 4, 1, 1))
    radii = random.uniform(4, 6, (count, 4, 1, 1))
    down, across = np.abs(np.mgrid[:SIDE, :SIDE][:, None, None] - centres) / radii
    discs = (np.hypot(down, across) < 1)[:, :2].any(axis=1, keepdims=True)
    squares = (np.maximum(down, across) < 0.89)[:, 2:].any(axis=1, keepdims=True)
    return (discs | squares) + random.normal(0, 0.2, discs.shape), discs


class Block(xpnn.BaseLayer):
    def __init__(self, inputs, outputs, dilation=1):
        self.convolve = Conv2D(inputs, outputs, 3, padding="same", dilation=dilation)
        self.normalise = BatchNorm(outputs)

    def forward(self, x):
        return xpnn.relu(self.normalise(self.convolve(x)))


class UNet(xpnn.BaseLayer):
    def __init__(self):
        self.down = [Block(1, 8), Block(8, 16)]
        self.bottom = [Block(16, 32), Block(32, 16, dilation=2)]
        self.up = [Block(16 + 16, 8), Block(8 + 8, 8)]
        self.halve, self.double, self.head = MaxPool2D(2), Upsample2D(2), Conv2D(8, 1, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(layer(x))
            x = self.halve(skips[-1])
        for layer in self.bottom:
            x = layer(x)
        for layer in self.up:
            x = layer(np.concatenate([self.double(x), skips.pop()], axis=1))
        return self.head(x)


def overlap(found, truth):
    return (found & truth).sum() / (found | truth).sum()


example = Example(__doc__)
random, steps = np.random.default_rng(0), 400 if example.small else 4000
(x, masks), (x_test, masks_test) = pictures(8 * steps, random), pictures(200, random)

net = xpnn.Network([UNet()], loss="binary_cross_entropy", seed=0)
optimizer = xpnn.Adam(xpnn.OneCycle(1e-2, steps=steps))
net.fit(x, masks, epochs=1, batch_size=8, optimizer=optimizer, verbose=False)
found = net.predict(x_test) > 0
print(f"intersection over union, by brightness: {overlap(x_test > 0.5, masks_test):.3f}")
print(f"intersection over union, by the U-Net: {overlap(found, masks_test):.3f}")

panels = {"Pictures": x_test, "Their discs": masks_test, "The U-Net's": found}
for (title, images), ax in zip(panels.items(), example.axes(3), strict=True):
    ax.imshow(np.block([[images[3 * row + col, 0] for col in range(3)] for row in range(3)]))
    ax.set_title(title)
    ax.set_axis_off()
example.save()
