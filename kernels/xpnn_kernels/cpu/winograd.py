"""3x3 convolutions by Winograd's F(4x4, 3x3), a few tiles at a time so that all stays in cache.

Each tile is changed into 36 rows of channels, one in each of 36 planes. Each plane then takes part
in a matrix product of its own. Channels are last, and vectors run along them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.machine import instruction, record_reader, run_kernel, scalar_reader
from xpnn_kernels.cpu.matmul import matmul_at
from xpnn_kernels.cpu.records import MASK_BITS, WINOGRAD
from xpnn_kernels.cpu.runs import run_carrier
from xpnn_kernels.cpu.skipping import bit_reader
from xpnn_kernels.cpu.vectors import I64, Vectors
from xpnn_kernels.formulas.winograd import INPUTS, OUTPUTS, PAIRS, PLANES, SIDE, STEP

winograd_at = record_reader(WINOGRAD)


def _weighted_sum(vectors: Vectors, weights: np.ndarray, values: Sequence[ir.Value]) -> ir.Value:
    builder = vectors.builder
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = builder.fmul(total, vectors.constant(weight))  # LLVM drops a factor of one
    for weight, value in others:
        total = vectors.multiply_add(value, vectors.constant(weight), total)
    return total


def _changed(
    vectors: Vectors, change: np.ndarray, line: Sequence[ir.Value], pairs_last: bool
) -> Sequence[ir.Value]:
    """change @ line"""
    unpaired = np.linalg.inv(PAIRS)
    for matrix in (unpaired @ change, PAIRS) if pairs_last else (PAIRS, change @ unpaired):
        line = [_weighted_sum(vectors, weights, line) for weights in matrix]
    return line


@helper
def _start(tile: int, dilation: int) -> int:
    """A dilated tile's pixels lie apart, and the next tiles take the pixels between them."""
    return STEP * tile if dilation == 1 else STEP * tile - (STEP - 1) * (tile % dilation)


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
        gap_down: ir.Value,
        gap_across: ir.Value,
        outside: ir.Value,
        planes: ir.Value,
        plane_stride: ir.Value,
        bias: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        pixel_bytes = builder.mul(channels, I64(size))
        down = builder.mul(builder.mul(gap_down, width), pixel_bytes)
        across = builder.mul(gap_across, pixel_bytes)

        def pixels(i: int) -> Iterator[ir.Value]:
            has_row = builder.icmp_unsigned("<", vectors.offset(y, i, gap_down), height)
            address = vectors.offset(corner, i, down)
            for j in range(side):
                address = vectors.opaque(builder.add(address, across) if j else address)
                has_col = builder.icmp_unsigned("<", vectors.offset(x, j, gap_across), width)
                yield builder.select(builder.and_(has_row, has_col), address, outside)

        def rows(j: int) -> Iterator[ir.Value]:
            address = vectors.offset(planes, j, plane_stride)
            for i in range(SIDE):
                address = vectors.opaque(vectors.offset(address, SIDE if i else 0, plane_stride))
                yield address

        sources, places = (pixels, rows) if into_planes else (rows, pixels)

        def piece(channel: ir.Value, mask: ir.Value | None) -> None:
            def at(start: ir.Value) -> ir.Value:
                return vectors.offset(start, channel, size)

            half_done = [
                _changed(
                    vectors,
                    change,
                    [vectors.load(at(source), mask) for source in sources(i)],
                    into_planes,
                )
                for i in range(change.shape[1])
            ]
            shift = None if into_planes else vectors.load(at(bias), mask)
            for i, line in enumerate(zip(*half_done, strict=True)):
                results = _changed(vectors, change, line, into_planes)
                for result, place in zip(results, places(i), strict=True):
                    vectors.store(builder.fadd(result, shift) if shift else result, at(place), mask)

        vectors.along_row(channels, piece)

    @large_helper
    def move_tiles(args: Any, tiled: Any, first: int, count: int) -> None:
        height, width, channels = tiled.height, tiled.width, tiled.channels
        image, place = divmod(first, args.down * args.across)
        down, across = divmod(place, args.across)
        for index in range(count):
            y = _start(down, args.dilation_down) - tiled.top
            x = _start(across, args.dilation_across) - tiled.left
            corner = tiled.images + ((image * height + y) * width + x) * channels * size
            move_tile(
                channels, corner, y, x, height, width, args.dilation_down, args.dilation_across,
                args.zeros if into_planes else args.spare,
                tiled.planes + index * tiled.tile_stride, tiled.plane_stride, args.bias,
            )  # fmt: skip
            across += 1
            if across == args.across:
                across, down = 0, down + 1
                if down == args.down:
                    down, image = 0, image + 1

    return move_tiles


def _blank_restorer(dtype: np.dtype) -> Any:
    """Makes a function that sets each output whose patch is all zeros to exactly the bias.

    Rounding leaves noise from the rest of the tile there. If the bias is zero, as it is at first, a
    ReLU would go by the sign of that noise. An output that is not finite is left as NaN.
    """
    size, read = dtype.itemsize, scalar_reader(dtype)
    nonzero_bits = bit_reader(dtype)

    @instruction()
    def restore(builder: ir.IRBuilder, count: ir.Value, bias: ir.Value, pixel: ir.Value) -> None:
        vectors = Vectors(builder, dtype)

        def piece(col: ir.Value, mask: ir.Value | None) -> None:
            here, there = (vectors.offset(start, col, size) for start in (bias, pixel))
            noise, exact = vectors.load(there, mask), vectors.load(here, mask)
            vectors.store(vectors.multiply_add(noise, vectors.constant(0), exact), there, mask)

        vectors.along_row(count, piece)

    @helper
    def is_blank(args: Any, image: int, y: int, x: int) -> bool:
        tiled = args.inputs
        for i in range(3):
            for j in range(3):
                row, col = y + i * args.dilation_down, x + j * args.dilation_across
                if 0 <= row < tiled.height and 0 <= col < tiled.width:
                    start = ((image * tiled.height + row) * tiled.width + col) * tiled.channels
                    for k in range(0, tiled.channels, MASK_BITS):
                        if nonzero_bits(tiled.images + (start + k) * size, tiled.channels - k):
                            return False
        return True

    @helper
    def restore_blanks(args: Any) -> None:
        inputs, outputs, zeros = args.inputs, args.outputs, 0
        for channel in range(outputs.channels):
            zeros += read(args.bias + channel * size) == 0
        pixel = outputs.images
        for image in range(args.tiles // (args.down * args.across) if zeros else 0):
            for y in range(outputs.height):
                for x in range(outputs.width):
                    if is_blank(args, image, y - inputs.top, x - inputs.left):
                        restore(outputs.channels, args.bias, pixel)
                    pixel += outputs.channels * size

    return restore_blanks


def winograd(dtype: np.dtype) -> Callable[[int, int], None]:
    """The convolution, or else the gradient of its changed kernels. Takes a `WINOGRAD`."""
    take_inputs = _tile_mover(dtype, INPUTS, into_planes=True)
    take_errors = _tile_mover(dtype, OUTPUTS.T, into_planes=True)
    give_outputs = _tile_mover(dtype, OUTPUTS, into_planes=False)
    restore_blanks, carry = _blank_restorer(dtype), run_carrier(dtype)

    def run(record: int, step: int) -> None:
        args = winograd_at(record)
        product, first = matmul_at(args.product.record), 0
        run_tiles = args.run_tiles
        while first < args.tiles:
            count = min(args.block_tiles, args.tiles - first)
            take_inputs(args, args.inputs, first, count)
            if args.is_gradient:
                take_errors(args, args.outputs, first, count)
                product.depth, product.adds = count, first % run_tiles
            else:
                product.rows = count
            for plane in range(PLANES):
                run_kernel(args.product.kernel, args.product.record, plane)
            if not args.is_gradient:
                give_outputs(args, args.outputs, first, count)
            first += count
            if args.totals and (first % run_tiles == 0 or first == args.tiles):
                elements = PLANES * product.rows * product.cols
                carry(elements, product.out.address, args.totals, int(first > run_tiles))
        if args.bias and args.bias != args.zeros:
            restore_blanks(args)

    return run
