import gzip
import os
import struct
import subprocess
import sys

import numpy as np
import platformdirs
import pytest
import sklearn.datasets
from numpy.testing import assert_allclose, assert_array_equal

from xpnn import datasets

HEADER = "MedInc,HouseAge,AveRooms,AveBedrms,Population,AveOccup,Latitude,Longitude,MedHouseVal"
TABLE = np.arange(10)[:, None] * 10 + np.arange(9) + 0.1
IMAGES = np.linspace(0, 255, 5 * 28 * 28).astype(np.uint8).reshape(5, 28, 28)
LABELS = np.array([3, 1, 4, 1, 9], np.uint8)

each_image_loader = pytest.mark.parametrize(
    ("load", "subfolder", "torchvision_name"),
    [
        (datasets.load_mnist, "mnist", "MNIST"),
        (datasets.load_fashion_mnist, "fashion-mnist", "FashionMNIST"),
    ],
)


@pytest.fixture(autouse=True)
def no_data_variable(monkeypatch, request):
    if "data_folder" not in request.fixturenames:
        monkeypatch.delenv("XPNN_DATA", raising=False)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx_files(folder, suffix="", encode=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", slice(3)), ("t10k", slice(3, None))):
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes(encode(idx_bytes(array[rows])))


def assert_holds_the_images(data):
    assert [array.dtype for array in data] == [np.float32, np.int64] * 2
    assert all(array.flags.c_contiguous and array.flags.writeable for array in data)
    assert_allclose(data.x_train, IMAGES[:3].reshape(3, 784) / 255, rtol=1e-6)
    assert_allclose(data.x_test, IMAGES[3:].reshape(2, 784) / 255, rtol=1e-6)
    assert_array_equal(data.y_train, LABELS[:3])
    assert_array_equal(data.y_test, LABELS[3:])


def assert_holds_the_table(data):
    assert (len(data.x_train), len(data.x_test)) == (8, 2)
    rows = np.vstack([np.c_[data.x_train, data.y_train], np.c_[data.x_test, data.y_test]])
    assert_array_equal(rows[rows[:, 0].argsort()], TABLE)


def test_import_loads_neither_scikit_learn_nor_torch():
    code = "import sys, xpnn.datasets; print([m for m in ('sklearn', 'torch') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_digits_are_scaled_and_split():
    x_train, y_train, x_test, y_test = datasets.load_digits()
    assert (x_train.shape, x_test.shape) == ((1437, 64), (360, 64))
    assert (x_train.dtype, y_train.dtype) == (np.float32, np.int64)
    assert (x_train.min(), x_train.max()) == (0, 1)
    assert set(y_test) == set(range(10))
    assert not {row.tobytes() for row in x_train} & {row.tobytes() for row in x_test}


@pytest.mark.parametrize(
    ("suffix", "encode"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)]
)
def test_idx_files_load_gzipped_or_not(tmp_path, suffix, encode):
    write_idx_files(tmp_path, suffix, encode)
    assert_holds_the_images(datasets.load_mnist(str(tmp_path)))


@each_image_loader
def test_torchvision_layout_is_read(tmp_path, load, subfolder, torchvision_name):
    write_idx_files(tmp_path / torchvision_name / "raw")
    assert_holds_the_images(load(tmp_path))


@each_image_loader
def test_images_come_from_the_data_folder(tmp_path, monkeypatch, load, subfolder, torchvision_name):
    write_idx_files(tmp_path / subfolder)
    monkeypatch.setenv("XPNN_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert_holds_the_images(load())


@each_image_loader
def test_torchvision_downloads_into_the_cache(
    tmp_path, monkeypatch, optional, load, subfolder, torchvision_name
):
    def download(self):
        write_idx_files(tmp_path / self.raw_folder)

    monkeypatch.setattr(optional("torchvision").datasets.MNIST, "download", download)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    assert_holds_the_images(load())
    assert (tmp_path / "xpnn" / "datasets" / torchvision_name / "raw").is_dir()


def test_download_without_torchvision_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="pip install torchvision"):
        datasets.load_mnist()


@pytest.mark.parametrize(("suffix", "encode"), [("", bytes), (".gz", gzip.compress)])
@pytest.mark.parametrize("mark", ["-", "."])
@pytest.mark.parametrize("folder_mark", [None, "-", "."])
def test_the_names_and_folders_of_mirrors_are_found(tmp_path, suffix, encode, mark, folder_mark):
    write_idx_files(tmp_path / "plain", suffix, encode)
    for path in list((tmp_path / "plain").iterdir()):
        folder = path.stem.replace("-idx", f"{folder_mark}idx") if folder_mark else ""
        os.renames(path, tmp_path / "mirror" / folder / path.name.replace("-idx", f"{mark}idx"))
    assert_holds_the_images(datasets.load_mnist(tmp_path / "mirror"))


def test_missing_file_is_named(tmp_path):
    write_idx_files(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels-idx1-ubyte"):
        datasets.load_mnist(tmp_path)


def test_mnist_is_not_taken_for_fashion_mnist(tmp_path):
    write_idx_files(tmp_path / "MNIST" / "raw")
    with pytest.raises(FileNotFoundError, match="FashionMNIST"):
        datasets.load_fashion_mnist(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "not an IDX file", id="empty"),
        pytest.param(b"<html>Not Found</html>", "not an IDX file", id="web page"),
        pytest.param(idx_bytes(LABELS), "not an IDX file of 3-dimensional", id="labels"),
        pytest.param(idx_bytes(IMAGES)[:10], "ends inside its header", id="cut header"),
        pytest.param(idx_bytes(IMAGES)[:-1], "needs 3920 bytes, but it holds 3919", id="cut"),
        pytest.param(idx_bytes(IMAGES) + b"x", "needs 3920 bytes, but it holds 3921", id="long"),
        pytest.param(gzip.compress(idx_bytes(IMAGES))[:-20], "truncated", id="cut gzip"),
        pytest.param(idx_bytes(IMAGES), "holds 5 images, but .* 3 labels", id="unpaired"),
    ],
)
def test_bad_idx_file_is_named_with_its_fault(tmp_path, content, message):
    write_idx_files(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte.*{message}"):
        datasets.load_mnist(tmp_path)


def test_housing_comes_from_a_csv_file(tmp_path):
    np.savetxt(tmp_path / "houses.csv", TABLE, delimiter=",", header=HEADER, comments="")
    assert_holds_the_table(datasets.load_california_housing(tmp_path / "houses.csv"))


def test_housing_comes_from_scikit_learn_by_default(monkeypatch):
    def fetch(return_X_y):
        return TABLE[:, :8], TABLE[:, 8]

    monkeypatch.setattr(sklearn.datasets, "fetch_california_housing", fetch)
    assert_holds_the_table(datasets.load_california_housing())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "not the California housing table"),
        (f"{HEADER}\n", "not the California housing table"),
        (f"{HEADER}\n1,2,3,4,5,6,7,8,9\n1,2,3", "damaged row"),
        (f"{HEADER}\n1,2,3,4,5,6,7,8,nine\n", "damaged row"),
    ],
)
def test_bad_housing_file_is_named(tmp_path, text, message):
    (tmp_path / "houses.csv").write_text(text)
    with pytest.raises(ValueError, match=f"houses.csv.*{message}"):
        datasets.load_california_housing(tmp_path / "houses.csv")


def test_real_housing_gives_the_published_line(data_folder):
    data = datasets.load_california_housing(data_folder / "california_housing.csv")
    line = np.polyfit(data.x_train[:, 0], data.y_train, 1)
    assert_allclose(line, [0.4193384939381271, 0.4445972916907879], rtol=1e-12)


def test_housing_comes_from_the_data_folder(tmp_path, monkeypatch):
    path = tmp_path / "california_housing.csv"
    np.savetxt(path, TABLE, delimiter=",", header=HEADER, comments="")
    monkeypatch.setenv("XPNN_DATA", str(tmp_path))
    monkeypatch.delattr(sklearn.datasets, "fetch_california_housing")
    assert_holds_the_table(datasets.load_california_housing())


@pytest.mark.parametrize(
    ("load", "subfolder", "first_labels", "mean_pixel"),
    [
        (datasets.load_mnist, "mnist", [5, 0, 4, 1, 9], 0.1307),
        (datasets.load_fashion_mnist, "fashion-mnist", [9, 0, 0, 3, 0], 0.2860),
    ],
)
def test_real_images(data_folder, load, subfolder, first_labels, mean_pixel):
    data = load(data_folder / subfolder)
    assert (data.x_train.shape, data.x_test.shape) == ((60_000, 784), (10_000, 784))
    assert list(data.y_train[:5]) == first_labels
    assert data.x_train.mean() == pytest.approx(mean_pixel, abs=1e-4)
