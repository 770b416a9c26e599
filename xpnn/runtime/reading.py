"""From the data that a call is given to a feed of checked rows, on the model's device."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from xpnn.data.feeds import Feed, Match, Reader
from xpnn.data.fields import Packed
from xpnn.data.inputs import make_feed
from xpnn.data.placement import placed
from xpnn.data.samples import Samples
from xpnn.data.streams import is_list_of_batches
from xpnn.layers.base import FusedLayer
from xpnn.losses import LOSSES, TracedLoss
from xpnn.runtime.model import Model


def _check_inputs(model: Model, samples: Samples) -> Samples:
    dense = model.first_dense if samples.x_shape == () else None
    if dense is not None and dense.in_size == len(samples) > 1:
        raise ValueError(
            f"x has shape ({len(samples)},), which is {len(samples)} samples of one input, but "
            f"layer {model.layers.index(dense)}, {dense!r}, expected {dense.in_size} inputs a "
            "sample; for one sample, pass x[None]"
        )
    model.outline(samples.x_shape, len(samples))
    if model.checks_input and isinstance(first := model.layers[0], FusedLayer):
        try:
            first.check_input(samples.x)
        except ValueError as error:
            shape = (len(samples), *samples.x_shape)
            raise ValueError(
                f"layer 0, {first!r}, cannot take x of shape {shape}: {error}"
            ) from None
    return samples


def _check_inputs_and_targets(model: Model, samples: Samples) -> Samples:
    assert model.loss is not None
    _check_inputs(model, samples)
    shapes = model.shapes(samples.x_shape)
    model.ending.check(shapes)
    if Packed in (type(shapes[-1]), type(samples.y_shape)) and type(model.loss) is not TracedLoss:
        raise ValueError(
            f"{model.loss.name} takes one array of outputs and one of targets; for several, "
            "write loss(y, outputs) in NumPy"
        )
    model.loss.check_targets(samples.y, samples.y_shape, shapes[-1])
    return replace(samples, leaves_out=True) if model.loss.leaves_out(samples.y) else samples


def _reader(model: Model, check: Any, needs_y: bool, match: Match, defers_x: bool) -> Reader:
    may_lack_y = isinstance(model.loss, TracedLoss)
    return Reader(model.dtype, partial(check, model), needs_y, match, may_lack_y, defers_x)


def on_device(model: Model, feed: Feed, is_reused: bool = False) -> Feed:
    return placed(feed, model.device, model.dtype, is_reused)


def for_outputs(
    model: Model, match: Match, x: Any, y: Any = None, needs_y: bool = False, defers_x: bool = False
) -> Feed:
    """Any y is for a metric, so it need not suit the loss."""
    return make_feed(x, y, None, _reader(model, _check_inputs, needs_y, match, defers_x))


def for_loss(
    model: Model, match: Match, x: Any, y: Any = None, weights: Any = None, defers_x: bool = False
) -> Feed:
    if model.loss is None:
        raise ValueError(
            "the network has no loss; pass loss= or call set_loss, with one of "
            + ", ".join(map(repr, LOSSES))
        )
    return make_feed(
        x, y, weights, _reader(model, _check_inputs_and_targets, True, match, defers_x)
    )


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
