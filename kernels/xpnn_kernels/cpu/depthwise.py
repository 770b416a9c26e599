"""Convolving each channel with a kernel of its own. Channels are last, and vectors run along them.

Tables say which taps of the kernel fall inside the image at each output, so no padded copy is made,
and the same code serves every stride and dilation, and the transposed convolution.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.machine import instruction, record_reader
from xpnn_kernels.cpu.records import DEPTHWISE, STRIP
from xpnn_kernels.cpu.runs import run_carrier, run_clearer
from xpnn_kernels.cpu.vectors import I64, Vectors

depthwise_at, strip_at = record_reader(DEPTHWISE), record_reader(STRIP)
STRIP_BYTES = STRIP.itemsize
# Pixels side by side share each load of a tap. More would crowd the cache when channels are many.
_PIXELS = 4
_PIXELS_A_RUN = 128  # of a gradient's sum, before it is carried to float64


def depthwise(dtype: np.dtype, is_gradient: bool) -> Callable[[int, int], None]:
    """out = bias + sum(source * kernels) over the taps. Takes a `DEPTHWISE`.

    With `is_gradient`, `out` holds an error, and `kernels` gets each image's gradient.
    """
    size, clear, carry = dtype.itemsize, run_clearer(dtype), run_carrier(dtype)

    @instruction()
    def convolve_pixels(
        builder: ir.IRBuilder,
        count: ir.Value,
        channels: ir.Value,
        tall: ir.Value,
        wide: ir.Value,
        source: ir.Value,
        source_step: ir.Value,
        source_down: ir.Value,
        source_across: ir.Value,
        kernels: ir.Value,
        kernel_down: ir.Value,
        kernel_across: ir.Value,
        bias: ir.Value,
        out: ir.Value,
        out_step: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)

        @contextmanager
        def each_tap(channel: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
            """Its address, and that of the source under it for the first pixel."""
            first_tap, corner = (vectors.offset(one, channel, size) for one in (kernels, source))
            with (
                builder.if_then(builder.icmp_signed(">", builder.mul(tall, wide), I64(0))),
                vectors.tight_loop(tall) as i,
                vectors.tight_loop(wide) as j,
            ):
                yield (
                    vectors.offset(vectors.offset(first_tap, i, kernel_down), j, kernel_across),
                    vectors.offset(vectors.offset(corner, i, source_down), j, source_across),
                )

        def emit(pixels: int) -> None:
            def side_by_side(first: ir.Value, step: ir.Value) -> list[ir.Value]:
                return [vectors.offset(first, pixel, step) for pixel in range(pixels)]

            def forward(channel: ir.Value, mask: ir.Value | None) -> None:
                start = vectors.load(vectors.offset(bias, channel, size), mask)
                sums = [vectors.variable(start) for _ in range(pixels)]
                with each_tap(channel) as (tap, under):
                    weight = vectors.load(tap, mask)
                    for total, place in zip(sums, side_by_side(under, source_step), strict=True):
                        value = vectors.load(place, mask)
                        builder.store(
                            vectors.multiply_add(value, weight, builder.load(total)), total
                        )
                places = side_by_side(vectors.offset(out, channel, size), out_step)
                for total, place in zip(sums, places, strict=True):
                    vectors.store(builder.load(total), place, mask)

            def gradient(channel: ir.Value, mask: ir.Value | None) -> None:
                places = side_by_side(vectors.offset(out, channel, size), out_step)
                errors = [vectors.load(place, mask) for place in places]
                with each_tap(channel) as (tap, under):
                    total = vectors.load(tap, mask)
                    for error, place in zip(errors, side_by_side(under, source_step), strict=True):
                        total = vectors.multiply_add(vectors.load(place, mask), error, total)
                    vectors.store(total, tap, mask)

            vectors.along_row(channels, gradient if is_gradient else forward)

        vectors.switch(count, range(1, _PIXELS + 1), emit)

    def run(record: int, step: int) -> None:
        args = depthwise_at(record)
        down, across, kernels = args.down, args.across, args.kernels
        for image in range(args.count):
            pending = carried = 0
            if is_gradient:
                kernels = args.kernels + image * args.kernel_elements * size
                clear(args.kernel_elements, kernels)
            for i in range(down.count):
                row = strip_at(down.strips + i * STRIP_BYTES)
                for j in range(across.count):
                    strip = strip_at(across.strips + j * STRIP_BYTES)
                    source = args.source + image * args.source_stride + row.source + strip.source
                    out = args.out + image * args.out_stride + row.out + strip.out
                    for done in range(0, strip.count, _PIXELS):
                        if is_gradient and pending >= _PIXELS_A_RUN:
                            carry(args.kernel_elements, kernels, args.totals, carried)
                            clear(args.kernel_elements, kernels)
                            pending, carried = 0, 1
                        count = min(strip.count - done, _PIXELS)
                        pending += count
                        convolve_pixels(
                            count, args.channels, row.taps, strip.taps,
                            source + done * across.source_step, across.source_step,
                            down.source_tap_step, across.source_tap_step,
                            kernels + row.tap + strip.tap, down.tap_step, across.tap_step,
                            args.bias, out + done * across.out_step, across.out_step,
                        )  # fmt: skip
            if is_gradient and carried:
                carry(args.kernel_elements, kernels, args.totals, carried)

    return run
