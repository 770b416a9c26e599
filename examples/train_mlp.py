"""Train a dense network on Fashion-MNIST, on a GPU or the CPU."""

from train_common import fashion_mnist, parse_options, train

from xpnn import ActivationLayer, AdamW, Dropout, FCLayer

options = parse_options(__doc__, epochs=20, batch_size=128)
layers = [
    *(FCLayer(784, 256), ActivationLayer("relu"), Dropout(0.2)),
    *(FCLayer(256, 128), ActivationLayer("relu")),
    FCLayer(128, 10),
]
train(options, layers, AdamW(1e-3), *fashion_mnist(options))
