"""Losses and metrics over only the targets that count: no padded step, and no class of -100."""

from functools import partial, reduce

import numpy as np

from xpnn.backend.arrays import Array, Shape, to_host
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.data.samples import Samples
from xpnn.losses import LEFT_OUT, CrossEntropy, CustomLoss, Loss, TracedLoss
from xpnn.runtime.model import Model
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas import masks as formulas

NOTHING_COUNTS = f"no target counts: each is at a padded step, or is {LEFT_OUT}"


def _terms(loss: Loss, output_shape: Shape) -> int:
    """How many of a sample's targets can be left out separately."""
    return loss.terms_a_sample(output_shape) if isinstance(loss, CrossEntropy) else output_shape[0]


def _require_loss_by_step(loss: Loss, output: Value) -> None:
    if isinstance(loss, CustomLoss):
        raise ValueError(
            f"{loss.name} has a derivative of its own, so it cannot leave padded steps out; give "
            "the loss alone, and use xpnn.mask_of(outputs) in it"
        )
    if isinstance(loss, CrossEntropy) and output.ndim == 2:
        raise ValueError(
            "cross_entropy would take padded steps for classes; write the loss in NumPy, with "
            "xpnn.mask_of(outputs)"
        )


def counts_of(ops: Ops, loss: Loss, output: Value, y: Value, leaves_out: bool) -> Value | None:
    """(n, terms), with 1 for each that counts; or None if all do."""
    count, mask, factors = output.shape[0], ops.mask, []
    if isinstance(loss, TracedLoss):  # which deals with them itself
        return None
    if mask is not None:
        _require_loss_by_step(loss, output)
        if (each := _terms(loss, output.shape[1:]) // mask.shape[1]) > 1:
            mask = ops.map(arithmetic.multiply, ops.constant(np.ones(each)), per_row=[mask])
        factors.append(mask.reshape(count, -1))
    if leaves_out and y.size < output.size:
        factors.append(ops.map(formulas.differs, y, per_row=[ops.scalar(LEFT_OUT)]))
    return reduce(partial(ops.map, arithmetic.multiply), factors) if factors else None


def term_weights(ops: Ops, counts: Value, weights: Value | None, is_mean: bool) -> Value:
    """A column with each term's weight. With `is_mean`, those that count make up for the others."""
    count, terms = counts.shape
    if weights is not None:
        counts = ops.map(arithmetic.multiply, counts, per_row=[weights])
    row = counts.reshape(1, -1)
    if not is_mean:
        return row.reshape(-1, 1)
    wanted = (
        ops.scalar(count) if weights is None else ops.map(formulas.row_sum, weights.reshape(1, -1))
    )
    sums = ops.over_ranks(wanted, ops.map(formulas.row_sum, row))
    return ops.map(formulas.rescaled, row, per_row=[*sums, ops.scalar(terms)]).reshape(-1, 1)


def applied(ops: Ops, loss: Loss, output: Value, y: Value, weights: Value, losses: Value) -> Value:
    """As `Loss.apply`, with each term for a sample."""
    rows, y = output.reshape(losses.size, -1), y.reshape(losses.size, -1)
    gradient = loss.apply(ops, rows, y, weights, losses.reshape(-1, 1))
    return gradient.reshape(*output.shape)


class MeanLoss:
    """Over many batches. It is the mean over the samples, unless some target has been left out."""

    def __init__(self) -> None:
        self.by_rows, self.by_terms = np.zeros(2), np.zeros(2)
        """Each a sum of losses, and what to divide it by."""
        self.is_by_terms = False

    def add(
        self, model: Model, total: float, samples: Samples, order: np.ndarray, mask: Array | None
    ) -> None:
        """`total` is the sum over these rows of each one's mean over all its terms."""
        assert model.loss is not None
        output_shape, is_own = model.shapes(samples.x_shape)[-1], isinstance(model.loss, TracedLoss)
        rows, terms = len(order), 1 if is_own else _terms(model.loss, output_shape)
        mask = None if is_own else mask
        counts = None if mask is None else np.repeat(mask, terms // mask.shape[1], axis=1)
        if samples.leaves_out:
            assert samples.y is not None
            if not (kept := to_host(samples.y[order]) != LEFT_OUT).all():
                counts = kept if counts is None else counts & kept
        counted = rows * terms
        if counts is not None:
            weights = 1 if samples.weights is None else to_host(samples.weights[order])[:, 0]
            counted, self.is_by_terms = (counts.sum(axis=1) * weights).sum(), True
        self.by_rows += total, rows
        self.by_terms += total * terms, counted

    @staticmethod
    def of(parts: "tuple[MeanLoss, ...]") -> float:
        is_by_terms = any(part.is_by_terms for part in parts)
        total, count = np.sum([p.by_terms if is_by_terms else p.by_rows for p in parts], axis=0)
        if not count:
            raise ValueError(NOTHING_COUNTS)
        return float(total) / float(count)


def counted_steps(y: Array, outputs: Array, mask: np.ndarray) -> tuple[Array, Array]:
    """For a metric: a row for each step that counts."""
    if y.shape[:2] != mask.shape and mask.shape[1] > 1:
        raise ValueError(f"y has shape {y.shape}, but there are outputs for {mask.shape} steps")
    y = y if y.shape[:2] == mask.shape else y[:, None]
    return y[mask], (outputs if outputs.ndim > 2 else outputs[:, :, None])[mask]
