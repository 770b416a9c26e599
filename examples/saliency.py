"""The gradient of a class's score with respect to the picture shows which pixels decide it."""

import numpy as np
from common import Example, dense

import xpnn

example = Example(__doc__)
random = np.random.default_rng(0)


def beside_noise(digits):
    """Pictures of 8 x 16, whose right half is as bright as the left but says nothing."""
    noise = random.permuted(digits, axis=0)
    return np.dstack([digits.reshape(-1, 8, 8), noise.reshape(-1, 8, 8)]).reshape(-1, 128)


x, y, x_test, y_test = xpnn.datasets.load_digits()
x, x_test = beside_noise(x), beside_noise(x_test)
net = xpnn.Network(dense([128, 64, 10], "relu"), loss="cross_entropy", seed=0)
net.fit(x, y, 30 if example.small else 100, optimizer=xpnn.Adam(3e-3, l2=3e-3), verbose=False)
print(f"test accuracy: {net.evaluate(x_test, y_test, metric='accuracy'):.3f}")

# Each row of the result is the gradient of that picture's highest score.
saliency = abs(xpnn.grad(lambda x: net(x).max(axis=1))(x_test)).reshape(-1, 8, 16)
print(f"share of the saliency on the digit: {saliency[:, :, :8].sum() / saliency.sum():.2f}")

left, right = example.axes(2)
left.imshow(np.vstack(x_test[:3].reshape(-1, 8, 16)), cmap="gray_r")
right.imshow(np.vstack(saliency[:3]), cmap="magma")
left.set_title("Digits beside noise")
right.set_title("Their saliency")
example.save()
