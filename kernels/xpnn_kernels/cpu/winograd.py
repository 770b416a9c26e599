"""3x3 convolutions by Winograd's F(2x2, 3x3), a few tiles at a time so that all stays in cache.

Each tile is changed into 16 rows of channels, one in each of 16 planes. Each plane then takes part
in a matrix product of its own. Channels are last, and vectors run along them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import instruction, record_reader, run_kernel
from xpnn_kernels.cpu.matmul import matmul_at, stack_at
from xpnn_kernels.cpu.records import WINOGRAD
from xpnn_kernels.cpu.vectors import I64, Vectors
from xpnn_kernels.formulas.winograd import INPUTS, OUTPUTS

winograd_at = record_reader(WINOGRAD)

Grid = Sequence[Sequence[ir.Value]]


def _signed_sum(builder: ir.IRBuilder, signs: np.ndarray, values: Sequence[ir.Value]) -> ir.Value:
    terms = [(sign, value) for sign, value in zip(signs, values, strict=True) if sign]
    (sign, total), *others = sorted(terms, key=lambda term: -term[0])
    total = total if sign > 0 else builder.fneg(total)
    for sign, value in others:
        total = (builder.fadd if sign > 0 else builder.fsub)(total, value)
    return total


def _changed(builder: ir.IRBuilder, change: np.ndarray, grid: Grid) -> Grid:
    """change @ grid @ change.T, where `change` holds only 0, 1 and -1."""
    for _ in range(2):
        grid = [[_signed_sum(builder, signs, row) for row in grid] for signs in change]
    return grid


def _tile_mover(dtype: np.dtype, change: np.ndarray, into_planes: bool) -> Any:
    """Makes a function that moves a run of tiles between a `TILED` and its planes."""
    size, side = dtype.itemsize, change.shape[1] if into_planes else len(change)

    @instruction()
    def move_tile(
        builder: ir.IRBuilder,
        channels: ir.Value,
        corner: ir.Value,
        y: ir.Value,
        x: ir.Value,
        height: ir.Value,
        width: ir.Value,
        outside: ir.Value,
        planes: ir.Value,
        plane_stride: ir.Value,
        bias: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        pixel_bytes = builder.mul(channels, I64(size))

        def pixel(i: int, j: int) -> ir.Value:
            is_inside = builder.and_(
                builder.icmp_unsigned("<", builder.add(y, I64(i)), height),
                builder.icmp_unsigned("<", builder.add(x, I64(j)), width),
            )
            address = vectors.offset(corner, vectors.offset(I64(j), i, width), pixel_bytes)
            return builder.select(is_inside, address, outside)

        pixels = [[pixel(i, j) for j in range(side)] for i in range(side)]
        rows = [
            [vectors.offset(planes, 4 * i + j, plane_stride) for j in range(4)] for i in range(4)
        ]
        sources, places = (pixels, rows) if into_planes else (rows, pixels)

        def piece(channel: ir.Value, mask: ir.Value | None) -> None:
            def at(start: ir.Value) -> ir.Value:
                return vectors.offset(start, channel, size)

            given = [[vectors.load(at(source), mask) for source in row] for row in sources]
            shift = None if into_planes else vectors.load(at(bias), mask)
            for results, row in zip(_changed(builder, change, given), places, strict=True):
                for result, place in zip(results, row, strict=True):
                    vectors.store(builder.fadd(result, shift) if shift else result, at(place), mask)

        vectors.along_row(channels, piece)

    @helper
    def move_tiles(args: Any, tiled: Any, first: int, count: int) -> None:
        height, width, channels = tiled.height, tiled.width, tiled.channels
        image, place = divmod(first, args.down * args.across)
        down, across = divmod(place, args.across)
        for index in range(count):
            y, x = 2 * down - tiled.top, 2 * across - tiled.left
            corner = tiled.images + ((image * height + y) * width + x) * channels * size
            move_tile(
                channels, corner, y, x, height, width, args.zeros if into_planes else args.spare,
                tiled.planes + index * channels * size, tiled.plane_stride, args.bias,
            )  # fmt: skip
            across += 1
            if across == args.across:
                across, down = 0, down + 1
                if down == args.down:
                    down, image = 0, image + 1

    return move_tiles


def winograd(dtype: np.dtype) -> Callable[[int, int], None]:
    """The convolution, or else the gradient of its changed kernels. Takes a `WINOGRAD`."""
    take_inputs = _tile_mover(dtype, INPUTS, into_planes=True)
    take_errors = _tile_mover(dtype, OUTPUTS.T, into_planes=True)
    give_outputs = _tile_mover(dtype, OUTPUTS, into_planes=False)

    def run(record: int, step: int) -> None:
        args = winograd_at(record)
        product = matmul_at(stack_at(args.products.record).product.record)
        first = 0
        while first < args.tiles:
            count = min(args.block_tiles, args.tiles - first)
            take_inputs(args, args.inputs, first, count)
            if args.is_gradient:
                take_errors(args, args.outputs, first, count)
                product.depth, product.adds = count, first
                run_kernel(args.products.kernel, args.products.record, step)
            else:
                product.rows = count
                run_kernel(args.products.kernel, args.products.record, step)
                give_outputs(args, args.outputs, first, count)
            first += count

    return run
