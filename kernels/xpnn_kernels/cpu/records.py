"""The arguments of each kernel. Addresses and strides count bytes; sizes count elements."""

import numpy as np

CACHE_LINE = 64
MAX_OPERANDS = 16
BLOCK_ROWS = 48  # of a product: whole tiles, and whole cache lines of a transposed a
MASK_BITS = 64
SUM_RUN = 32
"""A longer sum is taken in runs of this many terms, which are added up in float64.

Each addition rounds, and equal terms all round the same way, so the error grows with the count.
This many stay within 1e-6 in float32.
"""
# A panel of b with a row for each bit has to fit the first-level cache.
SKIPPING_VECTORS, MOST_SKIPPING_VECTORS = 8, 10


def _record(*integers: str, **others: object) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers] + list(others.items()))


def field_offset(layout: np.dtype, name: str) -> int:
    assert layout.fields is not None
    return layout.fields[name][1]


CALL = _record("kernel", "record")

MATRIX = _record("address", "step_stride", "row_stride", "col_stride")
"""At a given step, element (i, j) is at address + step, i and j times their strides."""

MAP = _record(
    # The window to compute.
    "row",
    "col",
    "rows",
    "cols",
    # A window this wide has no gap between its rows in any operand; 0 if none has.
    "gapless_cols",
    # For sums of columns: scratch memory with a float64 for each element of the outputs.
    "totals",
    # For a formula with reductions: scratch memory with a row for each costly function in it, and
    # two vectors to spare after each.
    "kept",
    # The formula's inputs, then its outputs.
    operands=(MATRIX, (MAX_OPERANDS,)),
)

MATMUL = _record(
    "rows",
    "cols",
    "depth",
    "block_cols",
    "block_depth",
    # Tables of offsets: the tiles find a[i, k] at a's address + a_rows[i] + a_cols[k]. If a is
    # packed, they describe the packed block.
    "a_rows",
    "a_cols",
    # Optional, as 0: the row that each row of the product starts from.
    "bias",
    # Whether to start from what `out` holds instead.
    "adds",
    # Optional: scratch memory with a float64 for each element of `block_cols` columns of the
    # result. Each block of depth is then summed from zero, and those sums are added up here.
    "totals",
    # Whether zeros of a may be skipped without a look for NaN or infinity in b.
    "trusts_b",
    # Optional: scratch memory in which to lay out blocks of a and b.
    "packed_a",
    "packed_b",
    # To keep all of b packed for later products: the distance between its blocks.
    "packed_b_stride",
    # Whether an earlier product has done so.
    "b_is_packed",
    # For the kernel that skips zeros: scratch memory for the bits of a block of a.
    "masks",
    # Optional: scratch memory that takes each block of the product in place of `out`.
    "strip",
    # Which of the epilogue's operands is the product.
    "product_operand",
    # The epilogue's row number for the product's first row.
    "first_row",
    # For the one-row kernels: the row that they compute is really a column, and has one bias.
    "is_column",
    a=MATRIX,
    b=MATRIX,
    out=MATRIX,
    # Optional: a map kernel to run on each block of the product while it is in cache.
    epilogue=CALL,
)

CHOICE = _record("most_nonzero", skipping=CALL, dense=CALL)
"""Two calls for one MATMUL. The first is made if at most so many of a's every 64 are not zero."""

STACK_ITEM = _record("a", "b", "out")
STACK = _record("count", "items", product=CALL)
"""Repeats a product, at the addresses that each STACK_ITEM gives."""

LOOP = _record("count", "is_reversed", "first_calls", "later_calls")
"""Lists of CALLs that end with a null kernel. The first turn's may pack what later ones reuse."""

COPY = _record(
    "count",
    # Tables with an offset for each of `count` matrices.
    "source_offsets",
    "out_offsets",
    "rows",
    "cols",
    source=MATRIX,
    out=MATRIX,
)

LOOKUP = _record(
    "count",
    "cols",
    "table_rows",
    # A scatter-add keeps to these rows of the table.
    "first",
    "stop",
    # Its scratch memory: a TALLY for each of those rows, and float64 rows for frequent tokens.
    "tallies",
    "totals",
    table=MATRIX,
    tokens=MATRIX,
    rows=MATRIX,
)

TALLY = _record("count", "totals")
"""A token's terms in its latest run, and the address of its float64 totals once it has any."""

DISTINCT = _record(
    "count", "table_rows", "slots", "slot_bits", tokens=MATRIX, places=MATRIX, numbers=MATRIX
)
"""`slots` is scratch memory for 2 ** `slot_bits` int64."""

JOURNAL = _record("length", "has_fault")
"""How many rows it has saved, and whether NaN or infinity has been stored in any."""

STORE_ROWS = _record(
    "count", "cols", "witness", "journal", table=MATRIX, numbers=MATRIX, rows=MATRIX
)
"""`witness` is scratch memory for a row and one more element. The journal is optional."""

SAVE_ROWS = _record(
    "count",
    "cols",
    "table_rows",
    # The addresses of an int64, a JOURNAL, its list of rows, and a byte for each row of a table.
    "is_open",
    "journal",
    "saved",
    "is_saved",
    # Lists of this many addresses: of contiguous tables, and of where their saved rows go.
    "arrays",
    "tables",
    "copies",
    numbers=MATRIX,
)

# Contiguous images with channels last, and the places of a window on them.
GEOMETRY = _record(
    "height", "width", "channels", "down", "across",
    "tall", "wide", "stride_down", "stride_across", "top", "left",
    "dilation_down", "dilation_across",
)  # fmt: skip

POOL = _record(
    "count",
    "images",
    "pooled",
    # For the gradient only.
    "pooled_error",
    "image_error",
    # Optional, where many windows cover a pixel: scratch memory for one image's error in float64.
    "totals",
    # A table of the offsets of a window's pixels.
    "pixels",
    # Scratch memory for another such table, of a window that is partly on the padding.
    "edge_pixels",
    geometry=GEOMETRY,
)

FOLD = _record(window=MAP, images=np.int64, geometry=GEOMETRY)
"""Starts with a MAP, so that it can be a product's epilogue."""

STRIP = _record("out", "source", "tap", "taps", "count")
"""Along one axis, `count` outputs that use the same `taps` taps, with the offset of each first."""

AXIS = _record(
    # A table of `count` STRIPs.
    "strips",
    "count",
    # From one output of a strip to the next.
    "out_step",
    "source_step",
    # From one of an output's taps to the next.
    "tap_step",
    "source_tap_step",
)

DEPTHWISE = _record(
    "count",
    "channels",
    # Contiguous images with channels last, and the distance from each to the next.
    "source",
    "source_stride",
    "out",
    "out_stride",
    "kernels",
    "bias",
    # For a gradient: its size for one image, and scratch memory with as many float64s.
    "kernel_elements",
    "totals",
    # The kernel keeps its place in these: the current image's kernels, the pixels in a gradient's
    # latest run, whether `totals` holds earlier runs, and how far the source has been prefetched.
    "taps",
    "pending",
    "has_carried",
    "fetched",
    down=AXIS,
    across=AXIS,
)

REFRAME = _record(
    "count", "height", "width", "channels", "channel_stride", "out", "out_height", "out_width",
    images=MATRIX, down=MATRIX, across=MATRIX,
)  # fmt: skip
"""The steps of `images` are its images. `out` is contiguous, with channels last."""

TILED = _record(
    "images", "height", "width", "channels", "top", "left", "planes", "plane_stride", "tile_stride"
)
"""Contiguous images with channels last, their padding, and scratch memory for a block of tiles."""

WINOGRAD = _record(
    "is_gradient",
    "tiles",
    "block_tiles",
    # The tiles of one image.
    "down",
    "across",
    "dilation_down",
    "dilation_across",
    # Each has a place for every channel. Pixels outside an image are read from `zeros`, and
    # written to `spare`.
    "bias",
    "zeros",
    "spare",
    # For a gradient: how many tiles to sum in a run, and if that is not all of them, scratch memory
    # with a float64 for each of its elements.
    "run_tiles",
    "totals",
    inputs=TILED,
    outputs=TILED,
    # A MATMUL whose steps are the planes.
    product=CALL,
)

RANK_ONE_UPDATE = _record("rows", "cols", "scratch", a=MATRIX, b=MATRIX, out=MATRIX, lr=MATRIX)

SPARSE = _record("values", "columns", "row_starts", "index_bytes")
"""Compressed sparse rows."""

SPARSE_MATMUL = _record(
    # The addresses of a MATMUL, and of the SPARSE whose rows at `indices` are its a.
    "product",
    "source",
    # The rest is for a transposed a. The column of the source that gives the product's first row:
    "first_col",
    "block_rows",
    # Whether the epilogue can pass over a row that no stored value adds to. It needs a strip.
    "finishes_used_only",
    # Scratch memory: a CURSOR a sample, and two int64 for each row of a block. `tallies` and any
    # strip start as zeros, and are left so.
    "cursors",
    "tallies",
    "used",
    indices=MATRIX,
)

CURSOR = _record("column", "entry", "stop")
"""A place among the stored values of one row."""

COLUMN_LINES = _record(
    "cols", "pieces", "spans", "near_zero", knots=MATRIX, slopes=MATRIX, core=MATRIX, limits=MATRIX
)
"""An estimator's scaling, in float64. `near_zero` has two ends and a slope for each column."""

STORED_VALUES = _record(
    # The kernel's answer: the marks of all the values together.
    "every_mark",
    "lines",
    "count",
    "index_bytes",
    "values",
    "columns",
    "out",
    # A byte for each value, which starts as zero.
    "marks",
)
OUTSIDE_CORE, FAR, BAD_COLUMN = 1, 2, 4

GATHER = _record(
    "rows",
    "cols",
    # Of a dense source.
    "first_col",
    # The address of a MATRIX or SPARSE, so that binding other data changes only one record.
    "source",
    # Optional: takes the address of each row. Rows that can be read where they lie are not copied.
    "row_table",
    indices=MATRIX,
    out=MATRIX,
)

JOB = _record(
    "first_step",
    "last_step",
    "phases",
    "parts",
    # For each phase and part, the address of a list of CALLs that ends with a null kernel.
    "schedule",
    # A PROGRESS for each part.
    "progress",
    # A MAILBOX for each part, or 0 to work alone. The first is the caller's, and locks the others.
    "mailboxes",
)

# Two lines apart, because processors fetch cache lines in pairs.
_PADDING = (np.uint8, (2 * CACHE_LINE - 8,))
PROGRESS = np.dtype(
    [("claimed", np.int64), ("gap", _PADDING), ("finished", np.int64), ("end", _PADDING)]
)
MAILBOX = _record("state", "has_thread", "job", padding=(np.uint8, (2 * CACHE_LINE - 24,)))
