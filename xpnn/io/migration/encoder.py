"""The first release's encoders, as descriptions for `TableEncoder.from_description`."""

from typing import Any

import numpy as np

_GAP_FLAG = -1


def frame_encoder_description(attributes: dict[str, Any]) -> dict[str, Any]:
    """From those of a `FrameEncoder`, which put the gap flags first and the categories after."""
    numeric, codes = attributes["_numeric"], attributes["_codes"]
    flags = [(numeric[slot], _GAP_FLAG) for slot in attributes["_flagged"]]
    one_hot = [(place, code) for place, known in codes.items() for code in known.values()]
    plain = {"is_declared": False, "is_text": False, "spare": ()}
    return array_description(attributes["_fill"], attributes["_dtype"], attributes["labels"]) | {
        "width": len(attributes["labels"]),
        "numeric": np.array(numeric, np.int64),
        "categories": [{"place": at, "spellings": tuple(codes[at]), **plain} for at in codes],
        "indicators": np.array(flags + one_hot, np.int64).reshape(-1, 2),
    }


def array_description(medians: np.ndarray, dtype: Any, names: Any = None) -> dict[str, Any]:
    """For an estimator that was fitted with no encoder. Its scaling's centres are medians."""
    return {
        "names": None if names is None else tuple(map(str, names)),
        "width": len(medians),
        "dtype": np.dtype(dtype).name,
        "numeric": np.arange(len(medians), dtype=np.int64),
        "medians": np.array(medians, np.float64),
        "categories": [],
        "indicators": np.zeros((0, 2), np.int64),
    }
