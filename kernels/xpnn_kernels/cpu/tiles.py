"""The register-level pieces of a matrix product."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu import bfloat16
from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.machine import instruction
from xpnn_kernels.cpu.records import CACHE_LINE
from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.vectors import I64, Vectors

Rows = tuple[int, int]
"""The address of a matrix with contiguous rows, and their stride."""


@helper
def even_share(left: int, most: int) -> int:
    """How many of `left` to take next, so that no thin piece remains: 7 is 4 + 3, not 6 + 1."""
    return most if left >= 2 * most else left if left <= most else (left + 1) // 2


def vector_count(vectors: Vectors, cols: ir.Value) -> tuple[ir.Value, ir.Value]:
    """How many vectors span `cols`, and the mask of the last one."""
    builder = vectors.builder
    whole = builder.udiv(builder.sub(cols, I64(1)), I64(vectors.lanes))
    return builder.add(whole, I64(1)), vectors.first(vectors.offset(cols, whole, -vectors.lanes))


def _tile(dtype: np.dtype, in_pairs: bool) -> Any:
    """out = start + a @ b, for `repeats` blocks of rows, each with all its sums in registers.

    Each step loads one row of b and broadcasts one column of a: ten loads feed 24 multiply-adds, so
    arithmetic sets the pace. There is code for each smaller block too, so edges waste no rows.
    a is read through tables of offsets, so it may be transposed, or the patches of an image.
    b, start and out are contiguous along a row. A `start` of 0 means zeros.
    Without mask registers, b's rows must be readable to the end of their last vector.
    """
    target = host()
    multiply_add = bfloat16.multiply_add if in_pairs else Vectors.multiply_add

    @instruction()
    def multiply_tile(
        builder: ir.IRBuilder,
        repeats: ir.Value,
        rows: ir.Value,
        cols: ir.Value,
        depth: ir.Value,
        a: ir.Value,
        a_rows: ir.Value,
        a_cols: ir.Value,
        b: ir.Value,
        b_stride: ir.Value,
        start: ir.Value,
        start_stride: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        count, edge = vector_count(vectors, cols)

        def emit(height: int, width: int) -> None:
            with vectors.tight_loop(repeats) as index:
                emit_one(height, width, builder.mul(index, I64(height)))

        def emit_one(height: int, width: int, first: ir.Value) -> None:
            masks = [None] * (width - 1) + [edge]
            b_masks = masks if target.has_mask_registers else [None] * width
            sums = {
                (i, j): vectors.variable(vectors.constant(0))
                for i in range(height)
                for j in range(width)
            }

            def places(
                base: ir.Value, stride: ir.Value
            ) -> Iterator[tuple[ir.Value, int, ir.Value]]:
                row = vectors.offset(base, first, stride)
                for i in range(height):
                    row = vectors.opaque(builder.add(row, stride) if i else row)
                    for j in range(width):
                        yield sums[i, j], j, vectors.offset(row, j, vectors.bytes)

            with builder.if_then(builder.icmp_signed("!=", start, I64(0))):
                for total, j, place in places(start, start_stride):
                    builder.store(vectors.load(place, masks[j]), total)
            # Another core may hold these lines; the arithmetic hides the time to get them back.
            for _, j, place in places(out, out_stride):
                if j * vectors.bytes % CACHE_LINE == 0:
                    vectors.prefetch(place, to_write=True)
            offsets = vectors.offset(a_rows, first, 8)
            row_starts = [builder.add(a, vectors.entry(offsets, i)) for i in range(height)]
            with vectors.tight_loop(depth) as k:
                along = vectors.entry(a_cols, k)
                b_start = vectors.offset(b, k, b_stride)
                b_row = [
                    vectors.load(vectors.offset(b_start, j, vectors.bytes), b_masks[j])
                    for j in range(width)
                ]
                for i in range(height):
                    factor = vectors.broadcast(builder.add(row_starts[i], along))
                    for j in range(width):
                        total = multiply_add(vectors, factor, b_row[j], builder.load(sums[i, j]))
                        builder.store(total, sums[i, j])
            for total, j, place in places(out, out_stride):
                vectors.store(builder.load(total), place, masks[j])

        def emit_heights(width: int) -> None:
            heights = range(1, target.tile_rows(width) + 1)
            vectors.switch(rows, heights, lambda height: emit(height, width))

        vectors.switch(count, range(1, target.tile_vectors + 1), emit_heights)

    return multiply_tile


def tiled_panel(dtype: np.dtype, in_pairs: bool) -> Any:
    """Makes a function for out = start + a @ b, where b is at most a tile wide."""
    lanes, most = host().lanes(dtype), host().tile_vectors
    wide_rows, narrow_rows = host().tile_rows(most), host().tile_rows(1)
    multiply_tile = _tile(dtype, in_pairs)

    @large_helper
    def multiply_panel(shape: Any, tables: Any, b: Rows, start: Rows, out: Rows) -> None:
        (rows, cols, depth), (a, a_rows, a_cols), i = shape, tables, 0
        most_rows = wide_rows if cols > (most - 1) * lanes else narrow_rows
        while i < rows:
            left = rows - i
            height = even_share(left, most_rows)
            whole = left // wide_rows if most_rows == wide_rows else left // narrow_rows
            repeats = max(whole - (whole * height < left), 1) if height == most_rows else 1
            multiply_tile(
                repeats, height, cols, depth, a, a_rows + 8 * i, a_cols, b[0], b[1],
                start[0] + i * start[1], start[1], out[0] + i * out[1], out[1],
            )  # fmt: skip
            i += repeats * height

    return multiply_panel


def panel_copy(dtype: np.dtype) -> Any:
    """Copy rows of `cols` elements, filling each one's last vector with zeros."""

    @instruction()
    def copy_panel(
        builder: ir.IRBuilder,
        rows: ir.Value,
        cols: ir.Value,
        source: ir.Value,
        source_stride: ir.Value,
        panel: ir.Value,
        panel_stride: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        with vectors.loop(rows) as row:
            here = vectors.offset(source, row, source_stride)
            there = vectors.offset(panel, row, panel_stride)

            def copy(col: ir.Value, mask: ir.Value | None) -> None:
                value = vectors.load(vectors.offset(here, col, dtype.itemsize), mask)
                vectors.store(value, vectors.offset(there, col, dtype.itemsize))

            vectors.along_row(cols, copy)

    return copy_panel


def square_transpose(dtype: np.dtype, in_pairs: bool) -> Any:
    """Transpose up to lanes x lanes elements or pairs in registers. Stores the whole square."""

    @instruction()
    def transpose_square(
        builder: ir.IRBuilder,
        rows: ir.Value,
        cols: ir.Value,
        source: ir.Value,
        source_stride: ir.Value,
        panel: ir.Value,
        panel_stride: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        lanes, half = vectors.lanes, vectors.lanes // 2
        mask, last = vectors.first(cols), builder.sub(rows, I64(1))
        square = []
        for i in range(lanes):
            row = builder.select(builder.icmp_signed("<", I64(i), last), I64(i), last)
            start = vectors.offset(source, row, source_stride)
            square.append(
                bfloat16.load_pairs(vectors, start, cols) if in_pairs else vectors.load(start, mask)
            )

        # Interleaving the top half with the bottom half, log2(lanes) times, is a transpose.
        zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        for _ in range(half.bit_length()):
            square = [
                vectors.shuffle(square[i], square[i + half], picks)
                for i in range(half)
                for picks in (zipped[:lanes], zipped[lanes:])
            ]
        for i, row in enumerate(square):
            vectors.store(row, vectors.offset(panel, i, panel_stride))

    return transpose_square
