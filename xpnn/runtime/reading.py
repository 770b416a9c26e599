"""From the data that a call is given to a feed of checked rows, on the model's device."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from xpnn.data.feeds import Check, Feed, Match, Reader
from xpnn.data.inputs import make_feed
from xpnn.data.placement import placed
from xpnn.data.streams import is_list_of_batches
from xpnn.losses import LOSSES, TracedLoss
from xpnn.runtime.model import Model


def _reader(model: Model, check: Check, needs_y: bool, match: Match) -> Reader:
    return Reader(model.dtype, check, needs_y, match, isinstance(model.loss, TracedLoss))


def on_device(model: Model, feed: Feed, is_reused: bool = False) -> Feed:
    return placed(feed, model.device, model.dtype, is_reused)


def for_outputs(model: Model, match: Match, x: Any, y: Any = None, needs_y: bool = False) -> Feed:
    """Any y is for a metric, so it need not suit the loss."""
    return make_feed(x, y, None, _reader(model, model.check_inputs, needs_y, match))


def for_loss(model: Model, match: Match, x: Any, y: Any = None, weights: Any = None) -> Feed:
    if model.loss is None:
        raise ValueError(
            "the network has no loss; pass loss= or call set_loss, with one of "
            + ", ".join(map(repr, LOSSES))
        )
    return make_feed(x, y, weights, _reader(model, model.check_inputs_and_targets, True, match))


def hold_out(
    model: Model,
    match: Match,
    data: Feed,
    validation: Any,
    random: Callable[[], np.random.Generator],
) -> tuple[Feed, Feed | None]:
    """The rows to train on, and any to validate on."""
    if validation is None:
        return data, None
    if isinstance(validation, Real):
        if not 0 < float(validation) < 1:
            raise ValueError(f"validation must be a fraction between 0 and 1, not {validation}")
        return data.split(float(validation), random())
    is_whole = not isinstance(validation, tuple | list) or is_list_of_batches(validation)
    parts = (validation,) if is_whole else validation
    if not 1 <= len(parts) <= 3:
        raise ValueError("validation must be (x, y), (x, y, sample_weight) or a fraction")
    try:
        held_out = for_loss(model, match, *parts)
        held_out.require_rereading("validation")
        return data, on_device(model, held_out, is_reused=True)
    except ValueError as error:
        raise ValueError(f"in the validation data, {error}") from None
