"""Predicting and scoring over a whole feed."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from xpnn.backend.arrays import Array, Shape, get_array_module, to_device, to_host
from xpnn.backend.devices import array_module
from xpnn.data.feeds import Feed, Piece
from xpnn.data.fields import Packed, unpacked
from xpnn.losses import LOSSES
from xpnn.metrics import METRICS, MetricFunction, accuracy, label_accuracy
from xpnn.runtime.carrying import State
from xpnn.runtime.counting import NOTHING_COUNTS, MeanLoss, counted_steps
from xpnn.runtime.model import Model
from xpnn.runtime.runner import Runner


def _empty_outputs(model: Model, piece: Piece) -> Array:
    shape = model.output_shape(piece.samples.x_shape)
    return array_module(model.device).empty((len(piece.order), *shape), model.dtype)


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else get_array_module(arrays[0]).concatenate(arrays)


def _by_steps(arrays: list[Array]) -> Array:
    """Joined. Sequences of several lengths give a row for each step."""
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = [array.reshape(-1, *array.shape[2:]) for array in arrays]
    return _joined(arrays)


def predict(
    runner: Runner,
    feed: Feed,
    destination: str = "cpu",
    is_noisy: bool = False,
    state: State | None = None,
) -> Any:
    outputs = []
    for piece in feed.pieces(1, None):
        output = _empty_outputs(runner.model, piece)
        runner.infer(piece.samples, piece.order, output, is_noisy, state=state)
        outputs.append(to_device(output, destination))
    whole = _joined(outputs)
    shape = runner.model.shapes(piece.samples.x_shape)[-1] if runner.model.traced else ()
    return unpacked(whole, shape) if isinstance(shape, Packed) else whole


def _measure(
    model: Model, metric: MetricFunction, y: Array, outputs: Array, x_shape: Shape, y_shape: Shape
) -> float:
    """The built-in metrics see logits as probabilities, and log-rates as rates."""
    loss, output_shape = model.loss, model.shapes(x_shape)[-1]
    if isinstance(output_shape, Packed) or isinstance(y_shape, Packed):
        if metric in METRICS.values():
            raise ValueError("with several outputs or targets, write your own metric(y, outputs)")
        return float(metric(unpacked(y, y_shape), unpacked(outputs, output_shape)))
    if metric in METRICS.values() and loss is not None:
        if loss.link is not None and not model.gives_probabilities(outputs, x_shape):
            outputs = loss.link(outputs)
        if metric is accuracy and loss == LOSSES["binary_cross_entropy"]:
            metric = label_accuracy
    elif y.size == outputs.size:
        y = y.reshape(outputs.shape)  # so that a user's metric cannot broadcast them
    return float(metric(y, outputs))


def score(
    runner: Runner, feed: Feed, metrics: Mapping[str, MetricFunction], with_loss: bool
) -> dict[str, float]:
    """Each metric, and "loss" if it is asked for. Only the loss takes sample weights."""
    model, mean = runner.model, MeanLoss()
    shapes = []  # a rank may have no rows
    targets, outputs = [], []
    for piece in feed.own_pieces():
        samples, order, _ = piece
        assert samples.y is not None
        outline = model.outline(samples.x_shape)
        output = _empty_outputs(model, piece) if metrics else None
        masks = None
        if outline.is_masked and not isinstance(samples.y_shape, Packed):
            masks = array_module(model.device).empty((len(order), outline.shapes[-1][0]), bool)
        inputs = samples if with_loss else samples.without_targets()
        total = runner.infer(inputs, order, output, masks=masks)
        masks = None if masks is None else to_host(masks)
        if with_loss:
            mean.add(model, total, samples, order, masks)
        if metrics:  # which are measured on the host
            y = to_host(samples.y[order]).reshape(len(order), *samples.y_shape)
            pair = y, to_host(output)
            y, output = pair if masks is None else counted_steps(*pair, masks)
            targets.append(y)
            outputs.append(output)
        shapes = [(samples.x_shape, samples.y_shape)]
    means, seen, *lists = zip(*feed.gathered((mean, shapes, targets, outputs)), strict=True)
    scores = {"loss": MeanLoss.of(means)} if with_loss else {}
    if metrics:
        y, predictions = (_by_steps(list(chain.from_iterable(parts))) for parts in lists)
        if not len(y):
            raise ValueError(NOTHING_COUNTS)
        for name, metric in metrics.items():
            scores[name] = _measure(
                runner.model, metric, y, predictions, *next(chain.from_iterable(seen))
            )
    return scores
