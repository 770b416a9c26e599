"""Kernel calls for convolutions by tiles. Each thread takes whole images."""

import math
from dataclasses import replace

from xpnn.backend.cpu.addresses import address
from xpnn.backend.cpu.blocking import Left
from xpnn.backend.cpu.multiply import multiply
from xpnn.backend.cpu.spatial import convolution_kernels
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.operations import LONGEST_CHAIN, PRODUCT_RUN
from xpnn.backend.tensor import Tensor
from xpnn.backend.winograd import Winograd, WinogradGradient, tile_grid
from xpnn_kernels.cpu.program import Call, Memory, address_of
from xpnn_kernels.cpu.records import CACHE_LINE, WINOGRAD
from xpnn_kernels.cpu.target import host
from xpnn_kernels.formulas.winograd import PLANES

BLOCK_BYTES = 300_000
_LEAST_TILES, _MOST_TILES = 24, 96


def _planes(images: Tensor, tiles: int, part: int, use: str, memory: Memory) -> Tensor:
    """Scratch memory with rows of whole vectors. An odd line spreads the planes over the cache."""
    channels, size = images.shape[-1], images.dtype.itemsize
    row = channels + -channels % host().lanes(images.dtype)
    plane = tiles * row + CACHE_LINE // size
    scratch = memory.scratch_array(part, use, PLANES * plane * size).view(images.dtype)
    return Tensor(Tensor.of(scratch).buffer, (PLANES, tiles, channels), (plane, row, 1))


def _tiled(images: Tensor, padding: tuple[int, int], planes: Tensor) -> tuple[int, ...]:
    """As a `TILED` record."""
    assert images.is_contiguous
    strides = (stride * planes.dtype.itemsize for stride in planes.strides[:2])
    return address(images), *images.shape[1:], *padding, address(planes), *strides


def winograd_task(op: Winograd | WinogradGradient, part: int, memory: Memory) -> Task:
    outputs = op.out if isinstance(op, Winograd) else op.error
    tile_bytes = PLANES * (op.images.shape[-1] + outputs.shape[-1]) * outputs.dtype.itemsize
    tiles = min(max(BLOCK_BYTES // tile_bytes // 8 * 8, _LEAST_TILES), _MOST_TILES)
    before = _planes(op.images, tiles, part, "planes before", memory)
    after = _planes(outputs, tiles, part, "planes after", memory)
    widest, grid = max(op.images.shape[-1], outputs.shape[-1]), tile_grid(outputs, op.dilation)
    zeros, spare = (address_of(memory.allocate(widest, outputs.dtype)) for _ in range(2))
    count = outputs.shape[0] * math.prod(grid)
    if isinstance(op, Winograd):
        stacks = before, op.kernels, after
        fields = {"bias": zeros if op.bias is None else address(op.bias)}
    else:
        stacks = before.transpose(0, 2, 1), after, op.out
        assert op.out.is_contiguous
        fields = {"is_gradient": True, "run_tiles": count}
        if count > LONGEST_CHAIN:
            fields["run_tiles"] = PRODUCT_RUN // tiles * tiles
            fields["totals"] = memory.totals(part, op.out.size)
    a, b, out = (replace(stack[0], step_stride=stack.strides[0]) for stack in stacks)
    # Only the blocked kernel can add to what is there.
    product = multiply(Left.of(a)._replace(is_one_row=False), b, out, part, memory)
    record = memory.record(
        WINOGRAD,
        tiles=count,
        block_tiles=tiles,
        down=grid[0],
        across=grid[1],
        dilation_down=op.dilation[0],
        dilation_across=op.dilation[1],
        zeros=zeros,
        spare=spare,
        inputs=_tiled(op.images, op.padding, before),
        outputs=_tiled(outputs, (0, 0), after),
        product=tuple(product),
        **fields,
    )
    return Task(
        part, Call(convolution_kernels(outputs.dtype).winograd, record), op.reads, op.writes
    )


def winograd_tasks(op: Winograd, parts: int, memory: Memory) -> list[Task]:
    return [
        winograd_task(replace(op, images=op.images[some], out=op.out[some]), part, memory)
        for part, some in enumerate(split(op.out.shape[0], parts))
    ]
