"""PyTorch's data sets and loaders train as the arrays that they hold."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, assert_same_weights, fit, mlp, normal

ROWS = 1100  # more than a data set is read in at once
X, LABELS = normal(ROWS, 4).astype(np.float32), np.arange(ROWS) % 3


def classifier(inputs=4):
    return mlp(inputs, 7, 3, loss="cross_entropy", dropout=0.2)


@pytest.fixture
def data(torch):
    return torch.utils.data


@pytest.fixture
def items(torch, data):
    """Makes a data set that can only be read an item at a time."""
    return lambda x=X, y=LABELS: data.StackDataset(torch.tensor(x), y.tolist())


@pytest.mark.parametrize("kind", ["tensors", "items"])
@pytest.mark.parametrize(
    "options",
    [{}, {"validation": 0.05, "sample_weight": np.arange(ROWS), "metrics": ["accuracy"]}],
    ids=["plain", "weighted and held out"],
)
def test_a_data_set(torch, data, items, kind, options):
    tensors = data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    dataset, net, expected = tensors if kind == "tensors" else items(), classifier(), classifier()
    history = fit(net, dataset, batch_size=30, **options)
    for name, curve in fit(expected, X, LABELS, batch_size=30, **options).curves.items():
        assert_close(history[name], curve, "float32")
    assert_same_weights(net, expected)
    assert_close(net.predict(dataset), expected.predict(X), "float32")


@pytest.mark.parametrize("sized", [True, False])
def test_a_loader_decides_the_batches(data, items, sized):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(X, LABELS, strict=True)

    loader = data.DataLoader(items() if sized else Stream(), batch_size=300)
    net, expected = classifier(), classifier()
    history = fit(net, loader, validation=loader)
    wanted = fit(expected, X, LABELS, batch_size=300, shuffle=False, validation=(X, LABELS))
    assert_same_weights(net, expected)
    assert_close(history.loss + history.val_loss, wanted.loss + wanted.val_loss, "float32")
    assert_close(net.predict(loader), expected.predict(X), "float32")
    assert net.evaluate(loader, metric="accuracy") == np.mean(net.predict(X).argmax(1) == LABELS)


@pytest.mark.parametrize("form", ["pictures", "tensors", "loader"])
def test_torchvisions_mnist(optional, data, tmp_path, form):
    vision = optional("torchvision")
    images = np.random.default_rng(0).integers(0, 256, (40, 28, 28), np.uint8)
    labels, raw = LABELS[:40].astype(np.uint8), tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    transform = None if form == "pictures" else vision.transforms.ToTensor()
    dataset = vision.datasets.MNIST(tmp_path, transform=transform)

    net, expected = classifier(784), classifier(784)
    fit(net, data.DataLoader(dataset, 16) if form == "loader" else dataset, shuffle=False)
    fit(expected, images.reshape(40, 784) / np.float32(255), labels, shuffle=False)
    assert_same_weights(net, expected)


@pytest.mark.parametrize("role", ["training", "validation"])
@pytest.mark.parametrize(("loaded", "place"), [(False, "item 1090"), (True, "batch 11.*row 90")])
@pytest.mark.parametrize("fault", ["NaN", "class numbers"])
def test_a_late_bad_item_is_named_and_leaves_no_trace(data, items, role, loaded, place, fault):
    x, y = X.copy(), LABELS.copy()
    if fault == "NaN":
        x[1090] = np.nan
    else:
        y[1090] = 3
    bad = data.DataLoader(items(x, y), 100) if loaded else items(x, y)
    net, untouched = classifier(), classifier()
    arguments = {"x": bad} if role == "training" else {"x": X, "y": LABELS, "validation": bad}
    with pytest.raises(ValueError, match=place) as caught:
        fit(net, **arguments)
    assert fault in str(caught.value)
    assert_same_weights(net, untouched)
    assert_array_equal(fit(net, X, LABELS).loss, fit(untouched, X, LABELS).loss)


def test_misuse_is_named(torch, data, items):
    loader = data.DataLoader(items(), 100)
    for x, options, message in [
        (items(), {"y": LABELS}, "y must be left out"),
        (loader, {"validation": 0.2}, "cannot be split"),
        (loader, {"sample_weight": LABELS}, "sample_weight"),
        (items(X[:0], LABELS[:0]), {}, "no rows"),
        (data.DataLoader(items(X[:0], LABELS[:0])), {}, "no rows"),
        (data.TensorDataset(torch.tensor(X)), {}, "must be a pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(classifier(), x, **options)
