"""The skip connection."""

from collections.abc import Iterable, Sequence

from xpnn.backend.arrays import Array
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.base import Backward, BaseLayer, FusedLayer, batch_shape, record_chain
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import arithmetic


def _listed(name: str, layers: BaseLayer | Iterable[BaseLayer]) -> list[BaseLayer]:
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in listed:
        if not isinstance(layer, BaseLayer):
            raise TypeError(f"{name} must be instances of xpnn.BaseLayer, not {layer!r}")
    return listed


def _require_alike(main: Value, skipped: Value) -> None:
    if main.shape != skipped.shape:
        raise ValueError(
            f"its layers give {batch_shape(main.shape[1:])}, but its skip gives "
            f"{batch_shape(skipped.shape[1:])}; pass a shortcut that makes them match"
        )


class Residual(FusedLayer):
    """y = layers(x) + x, or layers(x) + shortcut(x). Each is a layer or a list of them."""

    def __init__(
        self,
        layers: BaseLayer | Iterable[BaseLayer],
        shortcut: BaseLayer | Iterable[BaseLayer] | None = None,
    ) -> None:
        self.layers = _listed("a Residual's layers", layers)
        self.shortcut = [] if shortcut is None else _listed("a Residual's shortcut", shortcut)

    @property
    def sublayers(self) -> Sequence[BaseLayer]:
        return self.layers + self.shortcut

    @property
    def takes_tokens(self) -> bool:  # type: ignore[override]
        return any(layer.takes_tokens for layer in self.layers[:1] + self.shortcut[:1])

    def check_input(self, samples: Array) -> None:
        for layer in self.layers[:1] + self.shortcut[:1]:
            if isinstance(layer, FusedLayer):
                layer.check_input(samples)

    def fixed_settings(self) -> tuple[object, ...]:
        return list(self.layers), list(self.shortcut) or None

    def named_parameters(self) -> dict[str, Parameter]:
        return {
            f"{branch}.{index}.{name}": parameter
            for branch, layers in (("layers", self.layers), ("shortcut", self.shortcut))
            for index, layer in enumerate(layers)
            for name, parameter in layer.named_parameters().items()
        }

    def trace(self, x: Value) -> Value:
        main, skipped = x.copy(), x.copy()
        for layer in self.shortcut:
            skipped = layer(skipped)
        for layer in self.layers:
            main = layer(main)
        _require_alike(main, skipped)
        return skipped + main

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        mask = ops.mask
        (*_, skipped), skip_back = record_chain(ops, self.shortcut, x)
        skip_mask, ops.mask = ops.mask, mask
        (*_, main), main_back = record_chain(ops, self.layers, x)
        ops.mask = skip_mask if ops.mask is None else ops.mask
        _require_alike(main, skipped)

        def backward(error: Value) -> Value:
            main_error = skip_error = error
            for back in reversed(skip_back):
                skip_error = back(skip_error)
            for back in reversed(main_back):
                main_error = back(main_error)
            return ops.map_alike(arithmetic.add, skip_error, main_error)

        return ops.map_alike(arithmetic.add, skipped, main), backward
