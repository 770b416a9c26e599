"""Kernel calls for the operations on images. Each thread takes whole images."""

import math
from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix, offsets
from xpnn.backend.cpu.blocking import Left
from xpnn.backend.cpu.multiply import Epilogue, multiply
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.spatial import FoldMatmul, Pool, Reframe, Unpool
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Window
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import FOLD, POOL, REFRAME, SUM_RUN


class ConvolutionKernels(NamedTuple):
    fold: int
    winograd: int


def convolution_kernels(dtype: np.dtype) -> ConvolutionKernels:
    """Both at once, so that a new shape never finds one missing."""
    return ConvolutionKernels(
        kernel("windows", "fold", dtype), kernel("winograd", "winograd", dtype)
    )


def _geometry(images: Tensor, window: Window) -> tuple[int, ...]:
    """As a `GEOMETRY` record."""
    assert images.is_contiguous
    _, height, width, channels = images.shape
    return (
        height,
        width,
        channels,
        *window.places(height, width),
        *window.size,
        *window.stride,
        *window.padding,
        *window.dilation,
    )


def fold_tasks(op: FoldMatmul, parts: int, memory: Memory) -> list[Task]:
    places, tasks = op.a.shape[0] // op.out.shape[0], []
    for part, some in enumerate(split(op.out.shape[0], parts)):
        a, out = op.a[some.start * places : some.stop * places], op.out[some]
        record = memory.record(FOLD, images=address(out), geometry=_geometry(out, op.window))
        epilogue = Epilogue(Call(convolution_kernels(out.dtype).fold, record), 0, whole=("depth",))
        # The patches only ever exist a block at a time, so the product is given nowhere to go.
        nowhere = Tensor(out.buffer, (1, 1), (1, 1))
        call = multiply(Left.of(a), op.b, nowhere, part, memory, epilogue=epilogue)
        tasks.append(Task(part, call, [a, op.b], [out]))
    return tasks


def _most_covering(pool: Pool) -> int:
    """How many windows may cover one pixel."""
    axes = zip(pool.window.size, pool.window.stride, pool.out.shape[1:3], strict=True)
    return math.prod(min(-(-size // stride), places) for size, stride, places in axes)


def pool_tasks(op: Pool | Unpool, parts: int, memory: Memory) -> list[Task]:
    pool, name = (op, "pool") if isinstance(op, Pool) else (op.pool, "unpool")
    tensors = {"images": pool.images, "pooled": pool.out} if op is pool or pool.takes_max else {}
    if isinstance(op, Unpool):
        tensors |= {"pooled_error": op.error, "image_error": op.out}
    assert all(tensor.is_contiguous for tensor in tensors.values())
    function, tasks = kernel("windows", name, op.out.dtype, pool.takes_max), []
    is_long = op is not pool and _most_covering(pool) > SUM_RUN
    for part, some in enumerate(split(op.out.shape[0], parts)):
        record = memory.record(
            POOL,
            totals=memory.totals(part, pool.images[0].size) if is_long else 0,
            count=some.stop - some.start,
            pixels=memory.table(offsets(pool.window.patches(pool.images), slice(3, 5))),
            edge_pixels=memory.scratch(part, "edge pixels", 8 * math.prod(pool.window.size)),
            geometry=_geometry(pool.images, pool.window),
            **{field: address(tensor[some]) for field, tensor in tensors.items()},
        )
        reads = [tensor[some] for tensor in op.reads]
        tasks.append(Task(part, Call(function, record), reads, [op.out[some]]))
    return tasks


def reframe_tasks(op: Reframe, parts: int, memory: Memory) -> list[Task]:
    assert op.out.is_contiguous
    function, tasks = kernel("reframe", "reframe", op.out.dtype), []
    *strides, channel_stride = (stride * op.out.dtype.itemsize for stride in op.images.strides)
    for part, some in enumerate(split(op.out.shape[0], parts)):
        images, down, across, out = (tensor[some] for tensor in (*op.reads, op.out))
        record = memory.record(
            REFRAME,
            **dict(zip(("count", "height", "width", "channels"), images.shape, strict=True)),
            channel_stride=channel_stride,
            out=address(out),
            out_height=out.shape[1],
            out_width=out.shape[2],
            images=(address(images), *strides),
            down=matrix(down),
            across=matrix(across),
        )
        tasks.append(Task(part, Call(function, record), [images, down, across], [out]))
    return tasks
