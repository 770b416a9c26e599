"""Fashion-MNIST, with a residual convolutional network."""

from common import Example

import xpnn
from xpnn import ActivationLayer, BatchNorm, Conv2D, FCLayer, GlobalAvgPool, Residual

NAMES = ["top", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "shoe", "bag", "boot"]


def convolution(inputs, outputs, size=3, stride=1):
    return [Conv2D(inputs, outputs, size, stride, padding=size // 2), BatchNorm(outputs)]


def block(inputs, outputs, stride=1):
    main = [*convolution(inputs, outputs, 3, stride), ActivationLayer("relu")]
    shortcut = None if inputs == outputs else convolution(inputs, outputs, 1, stride)
    return [Residual(main + convolution(outputs, outputs), shortcut), ActivationLayer("relu")]


example = Example(__doc__)
x_train, y_train, x_test, y_test = xpnn.datasets.load_fashion_mnist()
x_train, x_test = x_train.reshape(-1, 1, 28, 28), x_test.reshape(-1, 1, 28, 28)
rows, epochs = (4_000, 2) if example.small else (len(x_train), 10)

layers = [*convolution(1, 16), ActivationLayer("relu")]
layers += [*block(16, 16), *block(16, 32, 2), *block(32, 64, 2), GlobalAvgPool(), FCLayer(64, 10)]
net = xpnn.Network(layers, loss="cross_entropy", seed=0)
optimizer = xpnn.AdamW(xpnn.OneCycle(8e-3, steps=epochs * rows // 64), weight_decay=0.1)
history = net.fit(x_train[:rows], y_train[:rows], epochs, batch_size=64, optimizer=optimizer)
guesses = net.predict(x_test).argmax(axis=1)
print(f"test accuracy: {(guesses == y_test).mean():.4f}")

left, right = example.axes(2)
xpnn.plot.learning_curves(history, ax=left)
xpnn.plot.image_predictions(
    x_test[:20], guesses[:20], y_test[:20], class_names=NAMES, columns=5, ax=right
)
example.save()
