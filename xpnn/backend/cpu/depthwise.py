"""Kernel calls for depthwise convolutions. Each thread takes whole images."""

import math

import numpy as np

from xpnn.backend.cpu.addresses import address
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Window
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import DEPTHWISE


def _axis_record(
    window: Window, axis: int, source: Tensor, out: Tensor, is_transposed: bool, memory: Memory
) -> tuple[int, ...]:
    """As an `AXIS` record. Axis 0 is down, and 1 is across."""
    stride, dilation = window.stride[axis], window.dilation[axis]
    outputs = np.arange(out.shape[1 + axis])
    reaches = np.arange(window.size[axis]) * dilation - window.padding[axis]
    if is_transposed:  # outputs a stride apart meet the same taps
        outputs = outputs[np.argsort(outputs % stride, kind="stable")]
        sources, misses = np.divmod(outputs[:, None] - reaches, stride)
        sources[misses > 0] = -1
        common = math.gcd(stride, dilation)
        out_step, source_step = stride, 1
        tap_step, source_tap_step = stride // common, -dilation // common
    else:
        sources = outputs[:, None] * stride + reaches
        out_step, source_step, tap_step, source_tap_step = 1, stride, 1, dilation
    is_inside = (sources >= 0) & (sources < source.shape[1 + axis])
    first, taps = is_inside.argmax(axis=1), is_inside.sum(axis=1)
    goes_on = (np.diff(outputs) == out_step) & (np.diff(first) == 0) & (np.diff(taps) == 0)
    starts = np.flatnonzero(np.r_[True, ~goes_on])

    def in_bytes(line: int) -> int:
        return (line if axis == 0 else 1) * out.shape[3] * out.dtype.itemsize

    out_bytes, source_bytes, tap_bytes = map(
        in_bytes, (out.shape[2], source.shape[2], window.size[1])
    )
    strips = np.c_[
        outputs[starts] * out_bytes,
        sources[starts, first[starts]] * source_bytes,
        first[starts] * tap_bytes,
        taps[starts],
        np.diff(starts, append=len(outputs)),
    ]
    return (
        *(memory.table(strips), len(strips)),
        *(out_step * out_bytes, source_step * source_bytes),
        *(tap_step * tap_bytes, source_tap_step * source_bytes),
    )


def depthwise_tasks(op: Depthwise | DepthwiseGradient, parts: int, memory: Memory) -> list[Task]:
    assert all(tensor.is_contiguous for tensor in op.reads + op.writes)
    is_gradient = isinstance(op, DepthwiseGradient)
    source, out, is_transposed = (
        (op.source, op.out, op.is_transposed)
        if isinstance(op, Depthwise)
        else (op.images, op.error, False)
    )
    down, across = (
        _axis_record(op.window, axis, source, out, is_transposed, memory) for axis in (0, 1)
    )
    function, tasks = kernel("depthwise", "depthwise", out.dtype, is_gradient), []
    for part, some in enumerate(split(out.shape[0], parts)):
        if isinstance(op, Depthwise):
            reads = [source[some], op.kernels, op.bias]
            fields = {"kernels": address(op.kernels), "bias": address(op.bias)}
        else:
            reads, elements = [source[some], out[some]], op.out[0].size
            fields = {"kernels": address(op.out[some]), "kernel_elements": elements}
            fields["totals"] = memory.totals(part, elements)
        record = memory.record(
            DEPTHWISE,
            count=some.stop - some.start,
            channels=out.shape[3],
            source=address(source[some]),
            source_stride=source[0].size * out.dtype.itemsize,
            out=address(out[some]),
            out_stride=out[0].size * out.dtype.itemsize,
            down=down,
            across=across,
            **fields,
        )
        tasks.append(Task(part, Call(function, record), reads, [op.out[some]]))
    return tasks
