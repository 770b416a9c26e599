"""Handwritten digits, with a network of two hidden layers."""

from common import Example, dense

import xpnn

example = Example(__doc__)
x_train, y_train, x_test, y_test = xpnn.datasets.load_mnist()
rows, epochs = (10_000, 5) if example.small else (len(x_train), 15)

net = xpnn.Network(dense([784, 256, 128, 10], "relu"), loss="cross_entropy", seed=0)
optimizer = xpnn.Adam(xpnn.CosineDecay(3e-3, steps=epochs * rows // 128))
history = net.fit(
    x_train[:rows], y_train[:rows], epochs, batch_size=128, optimizer=optimizer, validation=0.05
)
print(f"test accuracy: {net.evaluate(x_test, y_test, metric='accuracy'):.4f}")

left, right = example.axes(2)
xpnn.plot.learning_curves(history, ax=left)
guesses = net.predict(x_test).argmax(axis=1)
shown = [*(guesses == y_test).nonzero()[0][:12], *(guesses != y_test).nonzero()[0][:12]]
xpnn.plot.image_predictions(x_test[shown], guesses[shown], y_test[shown], columns=6, ax=right)
right.set_title("Twelve right, and twelve wrong")
example.save()
