"""Convolving each channel with a kernel of its own. Channels are last, and vectors run along them.

Tables say which taps of the kernel fall inside the image at each output, so no padded copy is made,
and the same code serves every stride and dilation, and the transposed convolution.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import instruction, prefetch, record_reader
from xpnn_kernels.cpu.records import CACHE_LINE, DEPTHWISE, STRIP
from xpnn_kernels.cpu.runs import run_carrier, run_clearer
from xpnn_kernels.cpu.vectors import I64, Vectors

depthwise_at, strip_at = record_reader(DEPTHWISE), record_reader(STRIP)
STRIP_BYTES = STRIP.itemsize
_PIXELS = 8  # side by side: they share each load of a tap, and hide each other's latency
_BYTES_AHEAD = 4096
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
                    vectors.prefetch(vectors.offset(place, _PIXELS, out_step), to_write=True)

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

    @helper
    def fetch_ahead(args: Any, reach: int) -> None:
        """The taps hop about too much for the processor to see that the source is read in order."""
        fetched = args.fetched
        while fetched < reach + _BYTES_AHEAD:
            prefetch(fetched)
            fetched += CACHE_LINE
        args.fetched = fetched

    @helper
    def visit(
        args: Any, row: Any, strip: Any, count: int, source: int, out: int, axis: Any
    ) -> None:
        """`count` outputs in a line, along this `axis`."""
        if is_gradient:
            if args.pending >= _PIXELS_A_RUN:
                carry(args.kernel_elements, args.taps, args.totals, args.has_carried)
                clear(args.kernel_elements, args.taps)
                args.pending, args.has_carried = 0, 1
            args.pending += count
        convolve_pixels(
            count, args.channels, row.taps, strip.taps,
            source, axis.source_step, args.down.source_tap_step, args.across.source_tap_step,
            args.taps + row.tap + strip.tap, args.down.tap_step, args.across.tap_step,
            args.bias, out, axis.out_step,
        )  # fmt: skip

    @helper
    def visit_band(args: Any, row: Any, rows: int, source: int, out: int) -> None:
        """A few rows of outputs. Near the left and right edges their lines run down."""
        down, across = args.down, args.across
        lowest_tap = (row.taps - 1) * max(down.source_tap_step, 0)
        for j in range(across.count):
            strip = strip_at(across.strips + j * STRIP_BYTES)
            is_narrow = strip.count < rows
            outer, inner = (across, down) if is_narrow else (down, across)
            lines, length = (strip.count, rows) if is_narrow else (rows, strip.count)
            for line in range(lines):
                here = source + strip.source + line * outer.source_step
                there = out + strip.out + line * outer.out_step
                for done in range(0, length, _PIXELS):
                    count = min(length - done, _PIXELS)
                    if not is_narrow:
                        fetch_ahead(args, here + count * inner.source_step + lowest_tap)
                    visit(args, row, strip, count, here, there, inner)
                    here, there = here + count * inner.source_step, there + count * inner.out_step

    def run(record: int, step: int) -> None:
        args = depthwise_at(record)
        down, args.taps, args.fetched = args.down, args.kernels, args.source
        for image in range(args.count):
            if is_gradient:
                args.taps = args.kernels + image * args.kernel_elements * size
                args.pending = args.has_carried = 0
                clear(args.kernel_elements, args.taps)
            for i in range(down.count):
                row = strip_at(down.strips + i * STRIP_BYTES)
                source = args.source + image * args.source_stride + row.source
                out = args.out + image * args.out_stride + row.out
                for done in range(0, row.count, _PIXELS):
                    here, there = source + done * down.source_step, out + done * down.out_step
                    visit_band(args, row, min(row.count - done, _PIXELS), here, there)
            if is_gradient and args.has_carried:
                carry(args.kernel_elements, args.taps, args.totals, 1)

    return run
