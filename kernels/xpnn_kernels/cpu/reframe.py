"""Shifting and mirroring each image of a batch in its own way."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import instruction, record_reader, scalar_reader
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.records import REFRAME
from xpnn_kernels.cpu.runs import run_clearer, run_mover
from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.vectors import Vectors

reframe_at = record_reader(REFRAME)


@helper
def _inside(start: int, step: int, length: int, count: int) -> tuple[int, int]:
    """The range of i, below `count`, for which start + step * i is one of `length` pixels."""
    first = -start if step > 0 else start - length + 1
    return max(first, 0), min(first + length, count)


def reframe(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `REFRAME`."""
    size, lanes, read = dtype.itemsize, host().lanes(dtype), scalar_reader(dtype)
    clear, copy_run = run_clearer(dtype), run_mover(dtype, adds=False)

    @instruction()
    def copy_element(builder: ir.IRBuilder, source: ir.Value, out: ir.Value) -> None:
        vectors = Vectors(builder, dtype)
        vectors.store_first_lane(vectors.broadcast(source), out)

    def run(record: int, step: int) -> None:
        args = reframe_at(record)
        channels, pixel, channel_stride = args.channels, args.channels * size, args.channel_stride
        for image in range(args.count):
            down, across = element(args.down, step, image, 0), element(args.across, step, image, 0)
            top, down_step = int(read(down)), int(read(down + size))
            left, across_step = int(read(across)), int(read(across + size))
            rows = _inside(top, down_step, args.height, args.out_height)
            cols = _inside(left, across_step, args.width, args.out_width)
            frame = args.out + image * args.out_height * args.out_width * pixel
            clear(args.out_height * args.out_width * channels, frame)
            stride = across_step * args.images.col_stride
            for y in range(rows[0], rows[1]):
                source = element(args.images, image, top + down_step * y, left)
                out = frame + y * args.out_width * pixel
                if channel_stride == size and channels >= lanes:
                    for x in range(cols[0], cols[1]):
                        copy_run(channels, source + x * stride, out + x * pixel)
                else:
                    for channel in range(channels):
                        here, there = source + channel * channel_stride, out + channel * size
                        for x in range(cols[0], cols[1]):
                            copy_element(here + x * stride, there + x * pixel)

    return run
