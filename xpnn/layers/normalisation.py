"""Batch and layer normalisation, with PyTorch's formulas."""

import numpy as np

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, as_matrix, undo_transpose
from xpnn.checks import fraction, positive, whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.images import require_images
from xpnn.layers.masking import require_mask_shape
from xpnn.tracing.tape import current
from xpnn_kernels.formulas import arithmetic, masks
from xpnn_kernels.formulas import normalisation as formulas


class _Normalisation(FusedLayer):
    """`weights` scales the normalised values and starts at one; `bias` shifts them."""

    def __init__(self, size: int, eps: float = 1e-5) -> None:
        self.size, self.eps = whole_number("size", size), positive("eps", eps)
        self.add_parameter("weights", np.ones(self.size))
        self.add_parameter("bias", np.zeros(self.size))

    def _require_width(self, x: Value) -> None:
        if x.shape[-1] != len(self.weights):
            raise ValueError(f"expected a last axis of {len(self.weights)}, but got {x.shape[-1]}")


class LayerNorm(_Normalisation):
    """Give each row, along the last axis, a mean of zero and a variance of one."""

    def fixed_settings(self) -> tuple[object, ...]:
        return self.size, self.eps

    def trace(self, x: Value) -> Value:
        if not current().is_in_grad:  # its own way back is faster, but has no derivative
            return super().trace(x)
        self._require_width(x)
        centred = x - x.mean(axis=-1, keepdims=True)
        spread = np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + self.eps)
        return centred / spread * self.weights + self.bias

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        self._require_width(x)
        weights, bias = self._parameters["weights"], self._parameters["bias"]
        x, gain, share = ops.contiguous(x), ops.read(weights), ops.scalar(1 / x.shape[-1])
        y, mean, scale = ops.map(
            formulas.layer_norm, x, gain, ops.read(bias), per_row=[share, ops.scalar(self.eps)]
        )

        def backward(error: Value) -> Value:
            error = ops.contiguous(error)
            by_weights, by_bias = ops.sum_columns(
                formulas.gain_terms, error, x, per_row=[mean, scale]
            )
            ops.add_gradient(weights, by_weights)
            ops.add_gradient(bias, by_bias)
            return ops.map(
                formulas.layer_norm_backward, error, x, gain, per_row=[mean, scale, share]
            )

        return y, backward


class BatchNorm(_Normalisation):
    """Give each feature, or each channel of an image, a mean of zero and a variance of one.

    Training uses the batch's own statistics, and moves `running_mean` and `running_var` toward them
    by `momentum`. Prediction uses the running ones; so does a frozen layer, or a batch of one row.
    Padded steps are in no statistic.
    """

    mixes_steps = True

    def __init__(self, size: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(size, eps)
        self.momentum = 1.0 if momentum == 1 else fraction("momentum", momentum)
        for name, start in (("running_mean", 0), ("running_var", 1)):
            self.add_parameter(name, np.full(self.size, start))
            self._parameters[name].trainable = False

    def fixed_settings(self) -> tuple[object, ...]:
        return self.size, self.eps, self.momentum

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if x.ndim == 4:
            require_images(x, len(self.weights))
        else:
            self._require_width(x)
        order = (0, 2, 3, 1) if x.ndim == 4 else tuple(range(x.ndim))
        x = ops.contiguous(x.transpose(*order))
        weights, bias = self._parameters["weights"], self._parameters["bias"]
        count = as_matrix(x).shape[0]
        uses_batch = ops.training and count > 1 and id(self) not in ops.frozen
        # Fixed statistics pass no gradient back.
        share, *rates = self._shares(ops, x, count) if uses_batch else (ops.scalar(0),)
        mean, variance = self._statistics(ops, x, share, rates)
        scale, gain = ops.map(
            formulas.gains, variance, ops.read(weights), per_row=[ops.scalar(self.eps)]
        )
        y = ops.map(formulas.batch_norm, x, mean, gain, ops.read(bias))

        def backward(error: Value) -> Value:
            error = ops.contiguous(error.transpose(*order))
            by_weights, by_bias = ops.sum_columns(formulas.gain_terms, error, x, mean, scale)
            ops.add_gradient(weights, by_weights)
            ops.add_gradient(bias, by_bias)
            sums = (by_weights, by_bias)
            input_error = ops.map(
                formulas.batch_norm_backward, error, x, mean, scale, gain, *sums, per_row=[share]
            )
            return undo_transpose(input_error, order)

        return undo_transpose(y, order), backward

    def _shares(self, ops: Ops, x: Value, count: int) -> tuple[Value, ...]:
        """Each row's weight in a mean, the momentum, and the factor that unbiases the variance."""
        momentum = ops.scalar(self.momentum)
        if ops.mask is None:
            return ops.scalar(1 / count), momentum, ops.scalar(count / (count - 1))
        require_mask_shape(ops.mask.shape[:2], x.shape)
        counts = ops.mask.reshape(1, -1)
        rates = ops.map(masks.running_rates, ops.map(masks.row_sum, counts), momentum)
        return ops.map(masks.shares, counts).reshape(-1, 1), *rates

    def _statistics(
        self, ops: Ops, x: Value, share: Value, rates: list[Value]
    ) -> tuple[Value, Value]:
        running = self._parameters["running_mean"], self._parameters["running_var"]
        old_mean, old_variance = (as_matrix(ops.read(parameter)) for parameter in running)
        if not rates:
            return old_mean, old_variance
        rough_mean = ops.sum_columns(arithmetic.multiply, x, per_row=[share])
        moments = ops.sum_columns(formulas.moment_terms, x, rough_mean, per_row=[share])
        mean, variance = ops.map(formulas.mean_and_variance, rough_mean, *moments)
        moved = ops.map(formulas.running, old_mean, old_variance, mean, variance, per_row=rates)
        for parameter, value in zip(running, moved, strict=True):
            ops.write(parameter, value)
        return mean, variance
