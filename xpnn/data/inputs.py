"""Telling what kind of data a user has passed."""

import sys
from typing import Any

import numpy as np

from xpnn.data.feeds import ArrayFeed, Feed, Reader
from xpnn.data.items import DatasetFeed
from xpnn.data.mapped import MappedFeed, is_large_map
from xpnn.data.samples import checked_samples, relative_weights
from xpnn.data.streams import StreamFeed, is_list_of_batches, is_stream


def _is_torch(value: Any, kind: str) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, getattr(data, kind))


def make_feed(x: Any, y: Any, sample_weight: Any, reader: Reader) -> Feed:
    """Arrays in memory are checked now, and other rows as they are read."""
    lacks_y = reader.needs_y and y is None
    if not isinstance(x, np.ndarray) and (
        _is_torch(x, "Dataset") or is_stream(x) or (lacks_y and is_list_of_batches(x))
    ):
        if y is not None:
            raise ValueError(
                f"a {type(x).__name__} is read as a source of (x, y) pairs, so y must be left out"
            )
        return _feed_of_pairs(x, sample_weight, reader)
    if lacks_y and reader.may_lack_y:
        y = {}
    elif lacks_y:
        raise ValueError("y is missing; only a data set or a source of batches carries its own")
    x, y = reader.match(x, y)
    if is_large_map(x) or (isinstance(x, np.ndarray) and is_large_map(y)):
        return MappedFeed.of(x, y, sample_weight, reader)
    samples = checked_samples(x, y, sample_weight, reader.dtype, reader.defers_x)
    return ArrayFeed(reader.check(samples))


def _feed_of_pairs(source: Any, sample_weight: Any, reader: Reader) -> Feed:
    if not _is_torch(source, "Dataset"):
        if sample_weight is not None:
            raise ValueError(
                "sample_weight cannot be matched to a stream's rows; pass arrays or a data set"
            )
        return StreamFeed(source, reader)
    if _is_torch(source, "IterableDataset"):
        raise TypeError("an IterableDataset cannot be indexed; wrap it in a DataLoader")
    if type(source) is sys.modules["torch.utils.data"].TensorDataset:
        return make_feed(*reader.fields(source.tensors), sample_weight, reader)
    if len(source) == 0:
        raise ValueError("the data set has no rows")
    weights = relative_weights(sample_weight, len(source))
    return DatasetFeed(source, np.arange(len(source)), weights, reader)
