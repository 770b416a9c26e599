"""Scripts that take the class of their network, so that each runs alone or on ranks."""

import pickle
from pathlib import Path

import numpy as np

import xpnn
from tests.support import DeclaredDense, Holder, fit, in_parts, normal, regression
from tests.tracing.models import VAE, elbo
from xpnn import ActivationLayer, Dropout, FCLayer
from xpnn.layers.tree import parameters_of

# With batches of 16, the last has one row: fewer than there are ranks.
X, Y = regression(49)
LABELS = (Y[:, 0] > 0) + (Y[:, 1] > 0) * 1
FEW_OUT = np.where(np.arange(49) < 4, -100, LABELS)
WEIGHTS = np.arange(49.0) ** 2


def dense(kind, *middle, outputs=2, loss="mse", seed=0, **options):
    layers = [FCLayer(4, 7), ActivationLayer("tanh"), *middle, FCLayer(7, outputs)]
    return kind(layers, loss, seed=seed, **options)


def outcome(net, history):
    values = [parameter.value.ravel() for parameter in parameters_of(net.layers)]
    return {"weights": np.concatenate(values), **history.curves}


def train(net, x=X, y=Y, epochs=2, batch_size=16, **options):
    return outcome(net, fit(net, x, y, epochs, batch_size, **options))


def uneven_batches(kind):
    return train(dense(kind))


def weights_dropout_validation_and_metrics(kind):
    net = dense(kind, Dropout(0.3), outputs=3, loss="cross_entropy")
    return train(net, X, LABELS, sample_weight=WEIGHTS, validation=0.2, metrics=["accuracy"])


def clipping_in_float64(kind):
    return train(dense(kind, dtype="float64"), optimizer=xpnn.SGD(0.1, clip_norm=0.1, l2=0.01))


def muon(kind):
    return train(dense(kind, dtype="float64"), optimizer=xpnn.Muon(0.02, clip_norm=0.1))


def reference_forms(kind):
    return train(dense(kind, Dropout(0.3), compiled=False), validation=(X[:1], Y[:1]))


def several_threads_a_rank(kind):
    with in_parts(2):
        return train(dense(kind), optimizer=xpnn.SGD(0.1))


def a_layer_used_twice_and_a_users_layer(kind):
    twice, own = FCLayer(7, 7), DeclaredDense(normal(7, 7) / 3)
    return train(dense(kind, twice, own, twice), optimizer=xpnn.SGD(0.05))


def held_and_frozen_layers(kind):
    net = dense(kind, Holder([FCLayer(7, 7), FCLayer(7, 7)]), xpnn.BatchNorm(7))
    net.layers[2].inner[1].trainable = net.layers[3].trainable = False
    return train(net, optimizer=xpnn.SGD(0.05, 0.5))


def a_traced_model_with_noise(kind):
    return train(kind([VAE()], elbo, seed=0), X > 0, X > 0, optimizer=xpnn.SGD(0.05))


def sparse_embeddings(kind):
    """A row moves if any rank has used it, and else its momentum waits."""
    layers = [xpnn.Embedding(500, 3, sparse=True), xpnn.Flatten(), FCLayer(12, 2)]
    return train(kind(layers, "mse", seed=0), abs(30 * X).round(), optimizer=xpnn.SGD(0.05, 0.9))


def a_stream(kind):
    batches = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 49, 8)]
    return train(dense(kind), batches, None, validation=batches[:3])


def early_stopping(kind):
    stopping = xpnn.EarlyStopping(1)
    result = train(dense(kind), epochs=30, validation=(X, -Y), callbacks=[stopping])
    assert len(result["loss"]) < 30
    return result


def images(kind):
    layers = [xpnn.Conv2D(1, 3, 3), Dropout(0.2), xpnn.Flatten(), FCLayer(27, 2)]
    net = kind(layers, "mse", seed=0, compiled=False)
    return train(net, normal(49, 1, 5, 5), optimizer=xpnn.SGD(0.05))


def tokens(kind):
    layers = [xpnn.Embedding(5, 4), xpnn.PositionEmbedding(6, 4), Dropout(0.2), FCLayer(4, 5)]
    x = np.random.default_rng(0).integers(5, size=(49, 3))
    return train(kind(layers, "cross_entropy", seed=0), x, x[:, ::-1], optimizer=xpnn.SGD(0.1))


def padded_tokens(kind):
    layers = [xpnn.Embedding(5, 4, padding=0), xpnn.GRU(4, 5)]
    x = np.random.default_rng(0).integers(1, 5, (49, 4)) * (np.arange(4) <= LABELS[:, None])
    options = {"sample_weight": WEIGHTS, "validation": 0.2, "metrics": ["accuracy"]}
    return train(kind(layers, "cross_entropy", seed=0), x, x, optimizer=xpnn.SGD(0.1), **options)


def classifier(kind, **options):
    return dense(kind, outputs=3, loss="cross_entropy", **options)


def classes_left_out(kind):
    return train(classifier(kind), X, FEW_OUT, validation=(X, FEW_OUT))


def divergence_and_going_on(kind):
    net = dense(kind)
    try:
        fit(net, X, Y * 1e15, 5, optimizer=xpnn.SGD(1e6))
    except xpnn.DivergenceError:
        return train(net, optimizer=xpnn.SGD(0.1))
    raise AssertionError("it should have diverged")


ALIKE = [
    uneven_batches,
    weights_dropout_validation_and_metrics,
    clipping_in_float64,
    reference_forms,
    several_threads_a_rank,
    a_layer_used_twice_and_a_users_layer,
    held_and_frozen_layers,
    muon,
    a_traced_model_with_noise,
    sparse_embeddings,
    a_stream,
    early_stopping,
    images,
    tokens,
    padded_tokens,
    classes_left_out,
    divergence_and_going_on,
]


def shard(rank, size):
    """Very unequal in length."""
    return np.split(np.arange(49), [30, 47][: size - 1])[rank]


def shard_batches(rank, size):
    rows = shard(rank, size)
    return [rows[start : start + 4 + rank] for start in range(0, len(rows), 4 + rank)]


def with_batch_norm(kind):
    return kind([xpnn.BatchNorm(4), FCLayer(4, 2)], "mse", seed=0)


def on_ranks_only(distributed):
    kind, rank, size = distributed.Network, distributed.rank(), distributed.size()
    own, whole = shard(rank, size), {"batch_size": 49, "optimizer": xpnn.SGD(0.1)}
    validation = {"validation": (X[own], -Y[own]), "metrics": ["r2"]}
    batches = [(X[rows], Y[rows]) for rows in shard_batches(rank, size)]
    return {
        "shards": train(dense(kind, sharded=True), X[own], Y[own], **whole, **validation),
        "shuffled shards": train(
            dense(kind, sharded=True), X[own], Y[own], optimizer=xpnn.SGD(1e-30)
        ),
        "sharded streams": train(dense(kind, sharded=True), batches, None),
        "one shard leaves out": train(
            classifier(kind, sharded=True), X[own], FEW_OUT[own], **whole
        ),
        "seeds": train(dense(kind, Dropout(0.3), seed=rank), validation=0.2),
        "one stops": train(dense(kind), epochs=5, callbacks=[lambda net, history: rank == 1]),
        "batch norm": train(with_batch_norm(kind), epochs=1, shuffle=False, **whole),
    }


def main(folder):
    from xpnn import distributed

    results = {case.__name__: case(distributed.Network) for case in ALIKE}
    results |= on_ranks_only(distributed)
    Path(folder, str(distributed.rank())).write_bytes(pickle.dumps(results))
