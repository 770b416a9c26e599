"""Train a convolutional network on Fashion-MNIST, on a GPU or the CPU."""

from train_common import fashion_mnist, parse_options, train

from xpnn import ActivationLayer, AdamW, BatchNorm, Conv2D, Dropout, FCLayer, Flatten, MaxPool2D

options = parse_options(__doc__, epochs=10, batch_size=128)
x, y, x_test, y_test = fashion_mnist(options)
x, x_test = x.reshape(-1, 1, 28, 28), x_test.reshape(-1, 1, 28, 28)

layers = []
for inputs, outputs in ((1, 32), (32, 64)):
    layers += [Conv2D(inputs, outputs, 3, padding=1), BatchNorm(outputs)]
    layers += [ActivationLayer("relu"), MaxPool2D(2)]
layers += [Flatten(), Dropout(0.3), FCLayer(64 * 7 * 7, 10)]
train(options, layers, AdamW(1e-3), x, y, x_test, y_test)
