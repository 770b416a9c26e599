"""Small standard data sets, as NumPy arrays split for training and testing."""

import gzip
import itertools
import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

__all__ = [
    "Dataset",
    "load_california_housing",
    "load_digits",
    "load_fashion_mnist",
    "load_mnist",
]

DATA_VARIABLE = "XPNN_DATA"
HOUSING_FILE = "california_housing.csv"
MNIST_FOLDER = "mnist"
FASHION_MNIST_FOLDER = "fashion-mnist"

_HOUSING_HEADER = (
    "MedInc,HouseAge,AveRooms,AveBedrms,Population,AveOccup,Latitude,Longitude,MedHouseVal"
)
_IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_IDX_UNSIGNED_BYTE = 0x08
_GZIP_MAGIC = b"\x1f\x8b"


class Dataset(NamedTuple):
    """Inputs, one sample a row, and their targets."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def load_digits() -> Dataset:
    """The 8x8 digits bundled with scikit-learn: float32 rows in [0, 1] and int64 labels."""
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    return _split((pixels / 16).astype(np.float32), labels.astype(np.int64))


def load_california_housing(path: str | os.PathLike[str] | None = None) -> Dataset:
    """Eight unscaled float64 features a district, and its median house value in $100,000.

    Reads the CSV file at `path`, or else `$XPNN_DATA/california_housing.csv` if it exists.
    Otherwise scikit-learn downloads the data, once.
    """
    if path is None:
        path = _find_in_data_folder(HOUSING_FILE)
    if path is not None:
        return _split(*_read_housing_csv(Path(path).expanduser()))

    from sklearn import datasets

    return _split(*datasets.fetch_california_housing(return_X_y=True))


def load_mnist(folder: str | os.PathLike[str] | None = None) -> Dataset:
    """Handwritten digits: float32 rows of 784 pixels in [0, 1], and int64 labels.

    Reads the four IDX files, gzipped or not, in `folder` or `folder/MNIST/raw`. With no folder
    it reads `$XPNN_DATA/mnist` if that exists; otherwise torchvision downloads the files, once.
    """
    return _load_idx_dataset(folder, MNIST_FOLDER, "MNIST")


def load_fashion_mnist(folder: str | os.PathLike[str] | None = None) -> Dataset:
    """Pictures of clothes: float32 rows of 784 pixels in [0, 1], and int64 labels.

    As `load_mnist`, with `folder/FashionMNIST/raw` and `$XPNN_DATA/fashion-mnist`.
    """
    return _load_idx_dataset(folder, FASHION_MNIST_FOLDER, "FashionMNIST")


def _split(x: np.ndarray, y: np.ndarray) -> Dataset:
    from sklearn.model_selection import train_test_split

    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=42)
    return Dataset(x_train, y_train, x_test, y_test)


def _find_in_data_folder(name: str) -> Path | None:
    if not (data_folder := os.environ.get(DATA_VARIABLE)):
        return None
    path = Path(data_folder, name).expanduser()
    return path if path.exists() else None


def _read_housing_csv(path: Path) -> tuple[np.ndarray, np.ndarray]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()
    if len(lines) < 2 or lines[0] != _HOUSING_HEADER:
        raise ValueError(
            f"{path} is not the California housing table: expected the header "
            f"{_HOUSING_HEADER}, then rows of numbers"
        )
    try:
        table = np.loadtxt(lines[1:], delimiter=",", usecols=range(9), ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} has a damaged row: {error}") from error
    return table[:, :-1], table[:, -1]


def _load_idx_dataset(
    folder: str | os.PathLike[str] | None, data_subfolder: str, torchvision_name: str
) -> Dataset:
    if folder is None:
        folder = _find_in_data_folder(data_subfolder) or _download(torchvision_name)
    root = Path(folder).expanduser()
    places = (root, root / torchvision_name / "raw")
    paths = [_find_idx_file(name, places) for name in _IDX_FILES]
    return Dataset(*_read_labelled_images(*paths[:2]), *_read_labelled_images(*paths[2:]))


def _download(torchvision_name: str) -> Path:
    """Return the cache folder, after fetching the data set into it if it is not yet there."""
    import platformdirs  # here, so that .ci/gpu runs where it is not installed

    cache = platformdirs.user_cache_path("xpnn") / "datasets"
    try:
        from torchvision import datasets
    except ImportError as error:
        raise ImportError(
            f"Downloading {torchvision_name} needs torchvision: pip install torchvision, "
            "or pass the folder that holds its four IDX files"
        ) from error
    getattr(datasets, torchvision_name)(cache, download=True)
    return cache


def _find_idx_file(name: str, places: tuple[Path, Path]) -> Path:
    """Mirrors spell it in two ways, and some archives unpack each file into a folder."""
    dotted = name.replace("-idx", ".idx")
    names = [spelling + suffix for spelling in (name, dotted) for suffix in ("", ".gz")]
    for place, folder, file in itertools.product(places, ("", *names), names):
        if (path := place / folder / file).is_file():
            return path
    raise FileNotFoundError(
        f"Found neither {name} nor {dotted}, with or without .gz, in {places[0]} or {places[1]}"
    )


def _read_labelled_images(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(images_path, rank=3)
    labels = _read_idx(labels_path, rank=1)
    count, height, width = images.shape
    if count != len(labels):
        raise ValueError(
            f"{images_path} holds {count} images, but {labels_path} holds {len(labels)} labels"
        )
    rows = images.reshape(count, height * width)
    return np.divide(rows, 255, dtype=np.float32), labels.astype(np.int64)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Parse two zero bytes, a type code, the rank, a big-endian size an axis, then the values."""
    content = path.read_bytes()
    # Browsers unzip downloads without renaming them, so the suffix proves nothing.
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error

    magic = bytes([0, 0, _IDX_UNSIGNED_BYTE, rank])
    if not content.startswith(magic):
        raise ValueError(
            f"{path} is not an IDX file of {rank}-dimensional bytes: "
            f"it starts with {content[:4]!r}, not {magic!r}"
        )
    header = struct.Struct(f">4x{rank}I")
    if len(content) < header.size:
        raise ValueError(f"{path} is truncated or damaged: it ends inside its header")
    shape = header.unpack_from(content)
    values = np.frombuffer(content, np.uint8, offset=header.size)
    if values.size != math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: its shape {shape} needs {math.prod(shape)} bytes, "
            f"but it holds {values.size}"
        )
    return values.reshape(shape)
