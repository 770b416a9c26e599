"""Which parameters Muon takes, and how a step updates each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from xpnn.backend import orthogonal
from xpnn.backend.arrays import Shape
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.base import FusedLayer
from xpnn.layers.embedding import Embedding, PositionEmbedding
from xpnn.layers.names import Named, parameter_names
from xpnn.parameter import Parameter
from xpnn_kernels.formulas import Formula, muon, updates

GAINS: dict[str, Callable[[int, int], float]] = {
    "original": lambda inputs, outputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda inputs, outputs: 0.2 * math.sqrt(max(inputs, outputs)),
    "spectral_unclamped": lambda inputs, outputs: math.sqrt(outputs / inputs),
}
"""What a matrix's rate is multiplied by, for each `adjust_lr_fn`."""


class Coefficients(NamedTuple):
    """One step's, or a run of steps'."""

    adam_lr: Any
    mean_share: Any
    square_share: Any
    adam_eps: Any
    adam_shrink: Any
    lr: Any
    shrink: Any
    share: Any
    reach: Any
    eps: Any
    a: Any
    b: Any
    c: Any


def _guarded(formula: Formula, guards: Sequence[Value]) -> Formula:
    for _ in guards:
        formula = updates.only_if_used(formula)
    return formula


@dataclass
class _Update:
    """AdamW's, unless it has a `shape` to be orthogonalised in."""

    decays: bool
    shape: Shape = ()
    gain: float = 1.0
    steps: int = 0
    is_exact: bool = True

    @property
    def work(self) -> int:
        return orthogonal.cost(self.shape, self.steps, self.is_exact) if self.shape else 0

    def record(
        self,
        ops: Ops,
        gradient: Value,
        kept: Sequence[Value],
        coefficients: Sequence[Value],
        l2: Value | None,
        guards: Sequence[Value],
    ) -> None:
        k, (value, momentum, _) = Coefficients(*coefficients), kept
        if l2 is not None:
            gradient = ops.map(muon.add_multiple, gradient, value, per_row=[l2])
        shrink = (k.shrink if self.shape else k.adam_shrink) if self.decays else ops.scalar(1)
        if not self.shape:
            per_row = [*k[:4], shrink, *guards]
            ops.map(_guarded(updates.adam, guards), gradient, *kept, per_row=per_row, out=kept)
            return
        formula, per_row = _guarded(muon.look_ahead, guards), [k.share, k.reach, *guards]
        _, direction = ops.map(formula, gradient, momentum, per_row=per_row, out=[momentum])
        direction = orthogonal.orthogonalise(
            ops, direction.reshape(*self.shape), self.steps, (k.a, k.b, k.c), k.eps, self.is_exact
        )
        value = value.reshape(-1, self.shape[-1])
        per_row = [k.lr, shrink, ops.scalar(self.gain), *guards]
        direction = direction.reshape(*value.shape)
        ops.map(_guarded(muon.descend, guards), direction, value, per_row=per_row, out=[value])


def _matching(
    setting: str, patterns: Sequence[str], names: dict[Parameter, Named]
) -> set[Parameter]:
    found = set()
    for pattern in patterns:
        if not (some := {p for p, name in names.items() if fnmatchcase(name.path, pattern)}):
            paths = ", ".join(name.path for name in names.values())
            raise ValueError(f"Muon's {setting} has {pattern!r}, which matches none of: {paths}")
        found |= some
    return found


def _is_filters(parameter: Parameter, name: Named) -> bool:
    return len(parameter.shape) > 2 and isinstance(name.layer, FusedLayer)


def _is_matrix(parameter: Parameter, name: Named) -> bool:
    is_table = isinstance(name.layer, Embedding | PositionEmbedding)
    return not is_table and (len(parameter.shape) == 2 or _is_filters(parameter, name))


@dataclass(frozen=True)
class Assignment:
    """The settings of a `Muon` that a recorded step depends on."""

    matrices: tuple[str, ...] | None
    decayed: tuple[str, ...] | None
    steps: int
    adjustment: str

    def __call__(self, layers: Sequence[Any], precision: str) -> dict[Parameter, _Update]:
        names = parameter_names(layers)
        decayed = names if self.decayed is None else _matching("decayed", self.decayed, names)
        if self.matrices is None:
            matrices = {p for p, name in names.items() if _is_matrix(p, name)}
        else:
            matrices = _matching("matrices", self.matrices, names)
        return {
            p: self._of_matrix(p, name, p in decayed, precision == "full")
            if p in matrices
            else _Update(p in decayed)
            for p, name in names.items()
        }

    def _of_matrix(self, parameter: Parameter, name: Named, decays: bool, exact: bool) -> _Update:
        shape = parameter.shape
        if len(shape) < 2:
            raise ValueError(f"Muon's matrices include {name.path}, whose shape is {shape}")
        if isinstance(name.layer, Embedding) and name.layer.sparse:
            raise ValueError(
                f"Muon's matrices include {name.path}, but Muon moves every row of a matrix, "
                "which sparse=True forbids"
            )
        if _is_filters(parameter, name):
            outputs, inputs = shape = shape[0], math.prod(shape[1:])
        else:
            inputs, outputs = shape[-2:]
        return _Update(decays, shape, GAINS[self.adjustment](inputs, outputs), self.steps, exact)
