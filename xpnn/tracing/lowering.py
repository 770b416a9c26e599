"""From a trace to the backend's operations, which have a kernel on each device."""

import math
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array, Shape
from xpnn.backend.operations import Copy, Lookup, ScatterAdd
from xpnn.backend.recorder import Recorder
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import broadcast, undo_transpose
from xpnn.tracing import layouts
from xpnn.tracing.fusion import Fuser, Group, is_fusible, simplified
from xpnn.tracing.tape import Node, Tape
from xpnn.tracing.views import Window, along
from xpnn_kernels.formulas import dropout


class Check(NamedTuple):
    """A table with a count of faults for each step, and what to raise if there is one."""

    table: Array
    error: type[Exception]
    message: str
    entry: Tensor
    """The current step's count."""

    def require(self, steps: int, first: int = 0) -> None:
        if self.table[first : first + steps].any():
            raise self.error(self.message)


_CHANNELS_LAST = 0, 2, 3, 1


def _has_channels_last(tensor: Tensor) -> bool:
    """As the image layers leave them, and as they are best kept."""
    is_strided = tensor.ndim == 4 and not tensor.is_contiguous
    return is_strided and tensor.shape[1] > 1 and tensor.strides[1] == 1


def _slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in window)


class Lowering:
    """Records nodes in their order, each when it or a later one is asked for."""

    def __init__(self, ops: Recorder, tape: Tape, roots: Iterable[Node]) -> None:
        roots = list(roots)
        self._ops, self._tape = ops, tape
        self._standing, nodes = simplified(tape.nodes, roots)
        self._waiting = nodes[::-1]
        self._fuser = Fuser(nodes, {self._standing[root] for root in roots}, self._formula)
        self._values: dict[Node, Any] = {}
        self._backwards: dict[Node, Callable[[Tensor], Tensor]] = {}
        self._masks: dict[Node, Tensor] = {}
        self.constants: dict[int, Array] = {}
        """The memory that the kernels read each constant from, by its number."""
        self.checks: list[Check] = []

    def bind(self, node: Node, tensor: Tensor) -> None:
        """Say where an input will be."""
        self._values[self._standing[node]] = layouts.reshaped(self._ops, tensor, node.shape)

    def value(self, root: Node) -> Tensor:
        node = self._standing[root]
        while self._waiting and self._waiting[-1].number <= node.number:
            step = self._waiting.pop()
            if is_fusible(step):
                self._fuser.add(step)
            elif step.op not in ("input", "literal"):
                self._values[step] = getattr(self, f"_{step.op}")(step, *map(self._read, step.args))
        return self._read(node)

    def contiguous(self, root: Node, shape: Shape) -> Tensor:
        return layouts.copied(self._ops, self.value(root), shape)

    def _read(self, node: Node) -> Any:
        self._fuser.store(node)
        return self._ops.constant(node.setting) if node.op == "literal" else self._values[node]

    def _formula(self, group: Group, outputs: list[Node]) -> None:
        ops, rank = self._ops, max(len(group.shape), 1)

        def padded(shape: Shape) -> Shape:
            return (1,) * (rank - len(shape)) + shape

        tensors = [layouts.reshaped(ops, self._values[n], padded(n.shape)) for n in group.operands]
        # Images have their channels last in memory, and are best left so.
        order, widest = tuple(range(rank)), max(tensors, key=lambda tensor: tensor.size)
        if not group.reductions and min(widest.strides) > 0 and widest.shape == group.shape:
            by_stride = sorted(order, key=lambda axis: -widest.strides[axis])
            is_moved = not widest.is_contiguous and widest.transpose(*by_stride).is_contiguous
            order = tuple(by_stride) if is_moved and by_stride[0] == 0 else order
        shape = tuple(padded(group.shape)[axis] for axis in order)
        tensors = [tensor.transpose(*order) for tensor in tensors]
        cut = rank - 1 if group.reductions else _best_cut(tensors, shape)
        cols = math.prod(shape[cut:])
        matrices = {
            node: layouts.as_operand(tensor, shape, cut) or self._spread(tensor, shape, cut)
            for node, tensor in zip(group.operands, tensors, strict=True)
        }
        if cols == 1:  # with no gaps, a column is one run of whole vectors
            matrices = {node: ops.contiguous(matrix) for node, matrix in matrices.items()}
        wide = [node for node, matrix in matrices.items() if matrix.shape[1] == cols]
        # In a column, a lone number is better held for the row: the kernel then runs down it.
        wide = [node for node in wide if matrices[node].size > 1] or wide
        narrow = [node for node in matrices if node not in wide]
        results = [ops.empty(tuple(padded(n.shape)[axis] for axis in order)) for n in outputs]
        ops.map(
            group.formula(wide + narrow, outputs),
            *(matrices[node] for node in wide),
            per_row=[matrices[node] for node in narrow],
            out=[result.reshape(math.prod(shape[:cut]), -1) for result in results],
        )
        for node, result in zip(outputs, results, strict=True):
            self._values[node] = layouts.reshaped(ops, undo_transpose(result, order), node.shape)

    def _spread(self, tensor: Tensor, shape: Shape, cut: int) -> Tensor:
        """A copy, broadcast along whichever of the rows and the columns it varies in."""
        rows, cols = (
            shape[part] if math.prod(tensor.shape[part]) > 1 else tensor.shape[part]
            for part in (slice(cut), slice(cut, None))
        )
        whole = broadcast(tensor, rows + cols)
        return layouts.copied(self._ops, whole, (math.prod(rows), math.prod(cols)))

    def _constant(self, node: Node) -> Tensor:
        tensor = self._ops.constant(self._tape.constants[node])
        self.constants[node.number] = tensor.buffer.storage
        return tensor

    def _parameter(self, node: Node) -> Tensor:
        return self._ops.read(node.setting[0])

    def _pulse(self, node: Node) -> Tensor:
        return self._ops.zeros(node.shape)

    def _uniform(self, node: Node) -> Tensor:
        ops, cols = self._ops, (node.shape or (1,))[-1]
        per_row = ops.row_numbers(math.prod(node.shape) // cols), ops.random_key()
        columns, out = ops.constant(np.arange(cols), np.uint32), ops.empty(node.shape)
        ops.map(dropout.uniform(ops.dtype), columns, per_row=per_row, out=[out.reshape(-1, cols)])
        return out

    def _reshape(self, node: Node, x: Tensor) -> Tensor:
        return layouts.reshaped(self._ops, x, node.shape)

    def _transpose(self, node: Node, x: Tensor) -> Tensor:
        return x.transpose(*node.setting)

    def _broadcast(self, node: Node, x: Tensor) -> Tensor:
        return broadcast(x, node.shape)

    def _slice(self, node: Node, x: Tensor) -> Tensor:
        return x[_slices(node.setting)]

    def _embed(self, node: Node, x: Tensor) -> Tensor:
        out = self._ops.zeros(node.shape)
        self._ops.emit(Copy(x, out[_slices(node.setting)]))
        return out

    def _concatenate(self, node: Node, *parts: Tensor) -> Tensor:
        is_image = any(map(_has_channels_last, parts))
        order, axis = _CHANNELS_LAST if is_image else tuple(range(len(node.shape))), node.setting
        out = undo_transpose(self._ops.empty(tuple(node.shape[each] for each in order)), order)
        for part, stop in zip(parts, accumulate(p.shape[axis] for p in parts), strict=True):
            window = along(node.shape, axis, stop - part.shape[axis], stop)
            self._ops.emit(Copy(part, out[_slices(window)]))
        return out

    def _dense(self, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        ops, depth = self._ops, x.shape[-1]
        rows = layouts.for_product(ops, x, (x.size // depth, depth))
        row = bias and layouts.as_rows(ops, bias, (1, bias.size))
        product = ops.matmul(rows, layouts.for_product(ops, weights, weights.shape), row)
        return product.reshape(*node.shape)

    def _batched(self, node: Node, a: Tensor, b: Tensor) -> Tensor:
        stack = node.shape[0], math.prod(node.shape[1:-2])
        a, b = (layouts.for_product(self._ops, one, stack + one.shape[-2:]) for one in (a, b))
        return self._ops.batched_matmul(a, b).reshape(*node.shape)

    def _column_sum(self, node: Node, x: Tensor) -> Tensor:
        return self._ops.sum_rows(layouts.for_product(self._ops, x, x.shape))

    def _take(self, node: Node, table: Tensor, rows: Tensor) -> Tensor:
        ops, out = self._ops, self._ops.empty(node.shape)
        table, rows = (layouts.copied(ops, one, one.shape) for one in (table, rows))
        ops.emit(Lookup(table, rows, out))
        return out

    def _scatter(self, node: Node, values: Tensor, rows: Tensor) -> Tensor:
        ops, out = self._ops, self._ops.empty(node.shape)
        values, rows = (layouts.copied(ops, one, one.shape) for one in (values, rows))
        ops.emit(ScatterAdd(values, rows, out))
        return out

    def _checked(self, node: Node, index: Tensor, faults: Tensor) -> Tensor:
        (table, entry), (error, message) = self._ops.results((1, 1)), node.setting
        self._ops.copy(layouts.reshaped(self._ops, faults, (1, 1)), entry)
        self.checks.append(Check(table, error, message, entry))
        return index

    def _block(self, node: Node, x: Tensor, *others: Tensor) -> Tensor:
        ops, outer = self._ops, self._ops.mask
        ops.mask = self.for_layer(others[-1]) if node.setting.takes_mask else None
        inputs = map(self.for_layer, (x, *others[: node.setting.takes_context]))
        try:
            output, self._backwards[node] = node.setting.record(ops, *inputs)
        except ValueError as error:  # which the trace could not foresee, as with a state
            raise ValueError(f"{node.setting.name}: {error}") from error
        self._masks[node], ops.mask = ops.mask, outer
        return output

    def _block_mask(self, node: Node, output: Tensor) -> Tensor:
        return self._masks[node.args[0]]

    def _block_gradients(self, node: Node, error: Tensor, output: Tensor) -> list[Tensor]:
        ops = self._ops
        outer = ops.gradients, ops.gradient_counts
        ops.gradients, ops.gradient_counts = {}, {}
        by_inputs: Any = self._backwards[node.args[1]](self.for_layer(error))
        gradients = list(by_inputs) if node.setting.takes_context else [by_inputs]
        gradients += (ops.gradients.get(p) or ops.zeros(p.shape) for p in node.setting.parameters)
        ops.gradients, ops.gradient_counts = outer
        return gradients + [ops.zeros((1,))] * node.setting.runs_backward

    def for_layer(self, tensor: Tensor) -> Tensor:
        """Contiguous, or an image with its channels last: all that layers hand one another."""
        if _has_channels_last(tensor):
            images = self._ops.contiguous(tensor.transpose(*_CHANNELS_LAST))
            return undo_transpose(images, _CHANNELS_LAST)
        return layouts.copied(self._ops, tensor, tensor.shape)

    def _call(self, node: Node, *inputs: Tensor) -> list[Tensor]:
        return node.setting.record(self._ops, *inputs)

    def _part(self, node: Node, whole: list[Tensor]) -> Tensor:
        return layouts.reshaped(self._ops, whole[node.setting], node.shape)


def _best_cut(tensors: list[Tensor], shape: Shape) -> int:
    """Where the rows end. The last axis is the columns, unless that would cost more copies."""
    cuts = [len(shape) - 1, *range(len(shape) - 2, 0, -1)] if len(shape) > 1 else [1]
    return min(cuts, key=lambda cut: sum(not layouts.as_operand(t, shape, cut) for t in tensors))
