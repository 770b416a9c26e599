"""Kernels over the windows of images. Channels are last, and vectors run along them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import instruction, record_reader, write_integer
from xpnn_kernels.cpu.records import FOLD, POOL
from xpnn_kernels.cpu.runs import run_clearer, run_mover
from xpnn_kernels.cpu.vectors import FLOAT64, I1, I64, Vectors, scalar_type

fold_at, pool_at = record_reader(FOLD), record_reader(POOL)


def fold(dtype: np.dtype) -> Callable[[int, int], None]:
    """A product's epilogue: add a block of patches to their places in the images. Takes a `FOLD`.

    Each image is cleared when its first patch arrives. What falls on the padding is dropped.
    """
    size, clear, add_run = dtype.itemsize, run_clearer(dtype), run_mover(dtype, adds=True)

    def run(record: int, step: int) -> None:
        args = fold_at(record)
        shape, block, patches = args.geometry, args.window, args.window.operands[0]
        line, patch_line = shape.width * shape.channels, shape.wide * shape.channels
        first, stop = block.col, block.col + block.cols
        first_line, stop_line = first // patch_line, (stop + patch_line - 1) // patch_line
        height, is_whole = shape.height, block.cols == shape.tall * patch_line
        # A line of a patch is one run of the image, unless dilation parts its pixels.
        pieces = 1 if shape.dilation_across == 1 else shape.wide
        piece, gap = patch_line // pieces, shape.dilation_across * shape.channels
        is_solid = is_whole and pieces == 1 and shape.dilation_down == 1
        number, place = divmod(block.row, shape.down * shape.across)
        down, across = divmod(place, shape.across)
        image = args.images + number * shape.height * line * size
        for row in range(block.row, block.row + block.rows):
            if first == 0 and down == 0 and across == 0:
                clear(shape.height * line, image)
            patch = patches.address + row * patches.row_stride
            y = down * shape.stride_down - shape.top
            x = (across * shape.stride_across - shape.left) * shape.channels
            if is_solid and 0 <= x <= line - patch_line:
                pixel = image + (y * line + x) * size
                for i in range(max(first_line, -y), min(stop_line, height - y)):
                    add_run(patch_line, patch + i * patch_line * size, pixel + i * line * size)
            else:
                for i in range(first_line, stop_line):
                    level = y + i * shape.dilation_down
                    for j in range(pieces if 0 <= level < height else 0):
                        start, left = i * patch_line + j * piece, x + j * gap
                        begin = max(first - start, 0, -left)
                        end = min(stop - start, piece, line - left)
                        if begin < end:
                            add_run(
                                end - begin,
                                patch + (start + begin) * size,
                                image + (level * line + left + begin) * size,
                            )
            across += 1
            if across == shape.across:
                across, down = 0, down + 1
                if down == shape.down:
                    down, image = 0, image + shape.height * line * size

    return run


def _each_window(dtype: np.dtype, start_image: Any, visit: Any) -> Callable[[int, int], None]:
    """Calls `visit` with the offsets of each window's image, corner in it, and pooled pixel.

    It is also given a table of the window's pixels and their count, which leave out the padding.
    """
    size = dtype.itemsize

    def run(record: int, step: int) -> None:
        args = pool_at(record)
        shape, pooled = args.geometry, 0
        pixel = shape.channels * size
        line, area = shape.width * pixel, shape.tall * shape.wide
        for number in range(args.count):
            image = number * shape.height * line
            start_image(args, image)
            for down in range(shape.down):
                y, x = down * shape.stride_down - shape.top, -shape.left
                top = max(y, 0)
                tall = min(y + shape.tall, shape.height) - top
                for _ in range(shape.across):
                    left, pixels = max(x, 0), args.pixels
                    wide = min(x + shape.wide, shape.width) - left
                    if tall * wide < area:
                        pixels = args.edge_pixels
                        for i in range(tall):
                            for j in range(wide):
                                write_integer(pixels + 8 * (i * wide + j), i * line + j * pixel)
                    visit(args, image, top * line + left * pixel, pooled, pixels, tall * wide)
                    x += shape.stride_across
                    pooled += pixel

    return run


def _divided(vectors: Vectors, value: ir.Value, count: ir.Value) -> ir.Value:
    builder = vectors.builder
    return builder.fdiv(value, vectors.splat(builder.sitofp(count, scalar_type(vectors.dtype))))


def pool(dtype: np.dtype, takes_max: bool) -> Callable[[int, int], None]:
    """Takes a `POOL`."""

    @instruction()
    def reduce_window(
        builder: ir.IRBuilder,
        channels: ir.Value,
        area: ir.Value,
        count: ir.Value,
        pixels: ir.Value,
        corner: ir.Value,
        out: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)

        def piece(channel: ir.Value, mask: ir.Value | None) -> None:
            start = vectors.offset(corner, channel, dtype.itemsize)
            total = vectors.variable(vectors.constant(-np.inf if takes_max else 0))
            combine = vectors.maximum if takes_max else builder.fadd
            with (
                vectors.loop(count) if takes_max else vectors.summing_loop(count, [total]) as index
            ):
                value = vectors.load(builder.add(start, vectors.entry(pixels, index)), mask)
                builder.store(combine(builder.load(total), value), total)
            result = (
                builder.load(total) if takes_max else _divided(vectors, builder.load(total), area)
            )
            vectors.store(result, vectors.offset(out, channel, dtype.itemsize), mask)

        vectors.along_row(channels, piece)

    @helper
    def start_image(args: Any, image: int) -> None:
        pass

    @helper
    def visit(args: Any, image: int, corner: int, pooled: int, pixels: int, count: int) -> None:
        shape, start, out = args.geometry, args.images + image + corner, args.pooled + pooled
        reduce_window(shape.channels, shape.tall * shape.wide, count, pixels, start, out)

    return _each_window(dtype, start_image, visit)


def unpool(dtype: np.dtype, takes_max: bool) -> Callable[[int, int], None]:
    """The gradient of `pool`. Takes a `POOL`."""
    size, clear, clear_totals = dtype.itemsize, run_clearer(dtype), run_clearer(FLOAT64)

    @instruction()
    def spread(
        builder: ir.IRBuilder,
        channels: ir.Value,
        area: ir.Value,
        count: ir.Value,
        pixels: ir.Value,
        overlaps: ir.Value,
        corner: ir.Value,
        pooled: ir.Value,
        error: ir.Value,
        out: ir.Value,
        totals: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        zero = vectors.constant(0)

        def piece(channel: ir.Value, mask: ir.Value | None) -> None:
            def at(start: ir.Value) -> ir.Value:
                return vectors.offset(start, channel, size)

            whole = vectors.load(at(error), mask)
            best = vectors.load(at(pooled), mask) if takes_max else None
            left = vectors.variable(whole if takes_max else _divided(vectors, whole, area))
            with vectors.loop(count) as index:
                pixel, share = vectors.entry(pixels, index), builder.load(left)
                if takes_max:
                    value = vectors.load(builder.add(at(corner), pixel), mask)
                    is_nan = builder.fcmp_unordered("uno", value, value)
                    wins = builder.or_(builder.fcmp_ordered("==", value, best), is_nan)
                    builder.store(builder.select(wins, zero, share), left)
                    share = builder.select(wins, share, zero)
                place = builder.add(at(out), pixel)
                has_earlier, has_totals = (
                    builder.icmp_signed("!=", value, I64(0)) for value in (overlaps, totals)
                )
                with builder.if_else(has_earlier) as (adding, setting):
                    with adding, builder.if_else(has_totals) as (many, few):
                        with many:
                            wide = vectors.offset(totals, builder.sub(place, out), 8 // size)
                            vectors.store(vectors.carry(share, wide, I1(0), mask), place, mask)
                        with few:
                            total = builder.fadd(vectors.load(place, mask), share)
                            vectors.store(total, place, mask)
                    with setting:
                        vectors.store(share, place, mask)

        vectors.along_row(channels, piece)

    @helper
    def start_image(args: Any, image: int) -> None:
        shape = args.geometry
        is_tiled = (
            shape.stride_down == shape.tall
            and shape.stride_across == shape.wide
            and shape.down * shape.tall - shape.top >= shape.height
            and shape.across * shape.wide - shape.left >= shape.width
        )
        if not is_tiled:
            clear(shape.height * shape.width * shape.channels, args.image_error + image)
        if args.totals:
            clear_totals(shape.height * shape.width * shape.channels, args.totals)

    @helper
    def visit(args: Any, image: int, corner: int, pooled: int, pixels: int, count: int) -> None:
        shape = args.geometry
        spread(
            shape.channels,
            shape.tall * shape.wide,
            count,
            pixels,
            int(shape.stride_down < shape.tall or shape.stride_across < shape.wide),
            args.images + image + corner,
            args.pooled + pooled,
            args.pooled_error + pooled,
            args.image_error + image + corner,
            args.totals + corner * (8 // size) if args.totals else 0,
        )

    return _each_window(dtype, start_image, visit)
