"""Models that 0.1.0 pickled into `pickles.xz`, beside what they answered then.

That release wrote the file by running this one. Never write it again.
"""

import lzma
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import xpnn
from xpnn import FCLayer, MLPClassifier, MLPRegressor, Network

FILE = Path(__file__).with_name("pickles.xz")
X = np.random.default_rng(0).normal(size=(120, 3))
Y = X @ [1, -2, 0.5]
MARKED = np.where(np.arange(120)[:, None] % 10 == 0, -9999, X)
TABLE = pd.DataFrame({"a": np.where(Y > 2, np.nan, Y), "b": ["Yes", "yes", "NA", None] * 30})
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 3, "random_state": 0}


def edited():
    mlp = MLPRegressor(**SMALL).fit(X, Y)
    mlp.coefs_[1] *= 2
    return mlp


def assigned():
    mlp = MLPRegressor(**SMALL)
    mlp.coefs_, mlp.intercepts_ = [np.ones((3, 4)), np.ones((4, 1))], [np.zeros(4), np.ones(1)]
    return mlp


def network():
    layers = [FCLayer(3, 3), xpnn.BatchNorm(3), xpnn.Dropout(0.2), FCLayer(3, 1)]
    net = Network(layers, "huber", seed=0, dtype="float64")
    net.fit(X, Y, 2, optimizer=xpnn.SGD(xpnn.StepDecay(0.1, 5), 0.9), verbose=False)
    return net


def fitted(kind, x, y, **settings):
    return lambda: kind(**SMALL | settings).fit(x, y), x, y


CASES = {
    "markers": fitted(MLPRegressor, MARKED, Y),
    "float32 and sgd": fitted(MLPRegressor, X.astype("f"), Y, solver="sgd", dropout=0.1),
    "poisson": fitted(MLPRegressor, X, abs(Y), loss="poisson", activation="identity"),
    "unscaled and sparse": fitted(MLPRegressor, sparse.csr_array(X * (X > 1)), Y, scale=False),
    "lbfgs": fitted(MLPClassifier, X, Y > 0, solver="lbfgs", activation="logistic"),
    "several labels": fitted(MLPClassifier, X, X > 0),
    "spellings": fitted(MLPClassifier, TABLE, X.argmax(axis=1)),
    "edited": (edited, X, Y),
    "assigned": (assigned, X, Y),
    "a network": (network, X, Y),
}


def answers(model, x, y):
    """As it was stored, and after more training."""
    predict = getattr(model, "predict_proba", model.predict)
    first = predict(x)
    if isinstance(model, Network):
        model.fit(x, y, 1, verbose=False)
    elif hasattr(model, "partial_fit"):
        model.partial_fit(x, y)
    return first, predict(x)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stored = {}
    for name, (make, x, y) in CASES.items():
        content = pickle.dumps(make())
        stored[name] = content, [a.tolist() for a in answers(pickle.loads(content), x, y)]
    stored["unfitted"] = pickle.dumps([MLPClassifier(alpha=2), FCLayer(2, 3), xpnn.Perceptron()])
    FILE.write_bytes(lzma.compress(pickle.dumps(stored)))
