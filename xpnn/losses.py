"""Losses: what targets each accepts, and how it joins a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from xpnn.activations import sigmoid
from xpnn.backend.arrays import (
    Array,
    Shape,
    as_float_array,
    as_real_array,
    beside,
    get_array_module,
    squeezed,
)
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.checks import named, whole_number
from xpnn.data.validation import require, require_between, require_indices
from xpnn.layers.adapter import shaped
from xpnn_kernels.formulas import Formula, arithmetic
from xpnn_kernels.formulas import losses as formulas

Limits: TypeAlias = tuple[float, float]
LossFunction: TypeAlias = Callable[[Array, Array], Any]

LEFT_OUT = -100
"""The class number of a target that does not count, as in PyTorch."""


def _difference(y_label: Any, y_pred: Any) -> Array:
    label, prediction = as_float_array(y_label, "y_label"), as_float_array(y_pred, "y_pred")
    if squeezed(label.shape) != squeezed(prediction.shape):
        raise ValueError(f"y_label has shape {label.shape}, but y_pred has {prediction.shape}")
    return prediction - label.reshape(prediction.shape)


def mse(y_label: Any, y_pred: Any) -> Array:
    """The mean squared error, over all elements."""
    return (_difference(y_label, y_pred) ** 2).mean()


def mse_deriv(y_label: Any, y_pred: Any) -> Array:
    """The gradient of `mse` by `y_pred`."""
    difference = _difference(y_label, y_pred)
    return 2 * difference / difference.size


def require_classes(y: Array, count: int, may_leave_out: bool = False) -> None:
    """`y` is a matrix."""
    if may_leave_out and y.min() == LEFT_OUT:
        y = get_array_module(y).where(y == LEFT_OUT, 0, y)
    require_indices(y, count, "y must hold class numbers")


def to_categorical(y: Any, num_classes: int | None = None) -> Array:
    """One-hot float32 rows for class numbers. `num_classes` defaults to the largest plus one."""
    labels = as_real_array(y, "y")
    if labels.ndim > 1 and labels.shape[-1] == 1:
        labels = labels[..., 0]
    if num_classes is None:
        require_between(labels.reshape(-1, 1), 0, 2**31, "y must hold class numbers")
        num_classes = int(labels.max()) + 1
    require_classes(labels.reshape(-1, 1), whole_number("num_classes", num_classes))
    classes = get_array_module(labels).arange(num_classes, dtype=np.float32)
    return formulas.one_hot(classes, labels[..., None])


@dataclass(frozen=True)
class Loss:
    """The mean of a formula over every element of the output."""

    name: str
    formula: Formula
    absorbs: str | None = None
    """A final activation that the formula applies itself, more exactly."""
    target_range: tuple[float, float] | None = None
    link: Callable[[Array], Array] | None = None
    """From the output to the targets' own scale."""

    def target_limits(self, kind: str, shape: Shape, output_shape: Shape) -> Limits | None:
        """For targets of that kind and shape, if lying between two numbers is all they must do."""
        return self.target_range or (-math.inf, math.inf)

    def check_targets(self, y: Array, shape: Shape, output_shape: Shape) -> None:
        """`y` has a row a sample; `shape` is that of a sample as the user gave it."""
        if squeezed(shape) != squeezed(output_shape):
            hint = "; for class numbers use loss='cross_entropy', or to_categorical(y)"
            raise ValueError(
                f"y has shape {(len(y), *shape)}, but {self.name} needs one target for each "
                f"output: {(len(y), *output_shape)}{hint if y.shape[1] == 1 else ''}"
            )
        if self.target_range is not None:
            low, high = self.target_range
            require_between(y, low, high, f"{self.name} needs y between {low:g} and {high:g}")

    def apply(
        self, ops: Ops, output: Value, y: Value, weights: Value | None, losses: Value
    ) -> Value:
        """Write each sample's part of the batch's loss to `losses`; return the output's gradient.

        `y` and `weights` have a row a sample.
        """
        rows, terms = losses.size, self.terms_in_mean(output.shape)
        flat, y = output.reshape(rows, -1), y.reshape(rows, -1)
        if y.size != output.size:  # class numbers
            y = ops.map(formulas.one_hot, ops.constant(np.arange(flat.shape[1])), per_row=[y])
        if weights is None:
            factor = ops.scalar(1 / terms)
        else:
            factors = ops.constant(np.full(losses.shape[1], 1 / terms))
            factor = ops.map(arithmetic.multiply, factors, per_row=[weights]).reshape(rows, 1)
        _, gradient = ops.map(
            self.formula, flat, y, per_row=[factor], out=[losses.reshape(rows, 1)]
        )
        return gradient.reshape(*output.shape)

    def leaves_out(self, y: Array) -> bool:
        """Whether any of these valid targets does not count."""
        return False

    def terms_in_mean(self, batch_shape: Shape) -> int:
        """What the sum over a batch of outputs is divided by."""
        return math.prod(batch_shape)

    def terms_a_sample(self, output_shape: Shape) -> int:
        """How many columns `losses` has."""
        return 1


class CrossEntropy(Loss):
    """The mean over rows of logits. Targets are class numbers, or rows of probabilities."""

    def target_limits(self, kind: str, shape: Shape, output_shape: Shape) -> Limits | None:
        are_numbers = kind != "f" and squeezed(shape) == squeezed(output_shape[:-1])
        return (0, output_shape[-1] - 1) if are_numbers else None

    def check_targets(self, y: Array, shape: Shape, output_shape: Shape) -> None:
        classes = output_shape[-1]
        if classes == 1:
            raise ValueError(
                "cross_entropy needs an output for each class, but the network has only one; "
                "use loss='binary_cross_entropy'"
            )
        if squeezed(shape) == squeezed(output_shape[:-1]):
            require_classes(y, classes, may_leave_out=True)
        elif squeezed(shape) == squeezed(output_shape):
            demand = "y's rows must be one-hot, or probabilities that sum to 1"
            require_between(y, 0, 1, demand)

            def sum_to_one(part: Array) -> Array:
                rows = part.reshape(len(part), -1, classes)
                whole = abs(rows.sum(axis=-1, keepdims=True, dtype=np.float64) - 1) < 0.01
                return get_array_module(rows).broadcast_to(whole, rows.shape).reshape(part.shape)

            require(y, sum_to_one, demand, "does not sum to 1")
        else:
            raise ValueError(
                f"y has shape {(len(y), *shape)}, but cross_entropy needs class numbers of shape "
                f"{(len(y), *output_shape[:-1])} or one-hot rows of {(len(y), *output_shape)}"
            )

    def leaves_out(self, y: Array) -> bool:
        return bool(y.min() < 0)

    def terms_in_mean(self, batch_shape: Shape) -> int:
        return math.prod(batch_shape[:-1])

    def terms_a_sample(self, output_shape: Shape) -> int:
        return math.prod(output_shape[:-1])


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Loss):
    """A user's `formula(y_label, y_pred)`, the mean over a batch, and its gradient by `y_pred`."""

    derivative: LossFunction

    def apply(
        self, ops: Ops, output: Value, y: Value, weights: Value | None, losses: Value
    ) -> Value:
        count, shape, training = output.shape[0], output.shape, ops.training

        def mean(label: Array, prediction: Array) -> float:
            return float(as_real_array(self.formula(label, prediction), self.name).mean())

        def evaluate(prediction: Array, label: Array, weight: Array = None) -> tuple[Array, Array]:
            label = label.reshape(shape)
            if weight is None:
                parts, weight = mean(label, prediction), 1
            else:
                each = [[mean(label[i : i + 1], prediction[i : i + 1])] for i in range(count)]
                parts = weight * get_array_module(weight).asarray(each)
            if not training:
                return parts / count, 0
            gradient = shaped(
                self.derivative(label, prediction), shape, f"{self.name}'s derivative"
            )
            gradient = beside(gradient, prediction).reshape(count, -1)
            return parts / count, (gradient * weight).reshape(shape)

        inputs = (output, y) if weights is None else (output, y, weights)
        parts, gradient = ops.call(evaluate, *inputs, shapes=[losses.shape, shape])
        ops.map(arithmetic.copy, parts, out=[losses])
        return gradient


class TracedLoss(Loss):
    """A user's `formula(y, outputs)` in NumPy, which gives each sample's loss or their mean."""

    def check_targets(self, y: Array, shape: Shape, output_shape: Shape) -> None:
        """Any will do."""

    def apply(
        self, ops: Ops, output: Value, y: Value, weights: Value | None, losses: Value
    ) -> Value:
        """The trace has gone on through the formula, so `output` is the parts themselves."""
        ops.copy(output, losses)
        return ops.constant(np.ones(output.shape))


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("mse", formulas.mse),
        Loss("mae", formulas.mae),
        Loss("huber", formulas.huber),
        Loss("poisson", formulas.poisson, target_range=(0, math.inf), link=np.exp),
        CrossEntropy("cross_entropy", formulas.cross_entropy, absorbs="softmax"),
        Loss(
            "binary_cross_entropy",
            formulas.binary_cross_entropy,
            absorbs="sigmoid",
            target_range=(0, 1),
            link=sigmoid,
        ),
    )
}


def resolve_loss(loss: str | LossFunction | Loss, derivative: LossFunction | None = None) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if loss is mse and derivative in (None, mse_deriv):
        return LOSSES["mse"]
    if not callable(loss):
        if derivative is not None:
            raise TypeError(f"the loss {loss!r} is given by name, so it takes no derivative")
        return named("loss", loss, LOSSES)
    name = getattr(loss, "__name__", repr(loss))
    if derivative is None:
        return TracedLoss(name, loss)
    if not callable(derivative):
        raise TypeError(f"the derivative of the loss {name} must be a function, not {derivative!r}")
    return CustomLoss(name, loss, derivative=derivative)
