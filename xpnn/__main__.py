"""`python -m xpnn`: train on the handwritten digits that come with scikit-learn."""

from xpnn import ActivationLayer, Dropout, FCLayer, Network, datasets


def main() -> None:
    x_train, y_train, x_test, y_test = datasets.load_digits()
    layers = [FCLayer(64, 128), ActivationLayer("relu"), Dropout(0.2), FCLayer(128, 10)]
    net = Network(layers, loss="cross_entropy", seed=0)
    net.summary()
    net.fit(x_train, y_train, epochs=100)
    print(f"test accuracy: {net.evaluate(x_test, y_test, metric='accuracy'):.1%}")


if __name__ == "__main__":
    main()
