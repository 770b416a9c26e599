"""A kernel of nothing but multiply-adds, for measuring the processor's peak."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.machine import instruction
from xpnn_kernels.cpu.vectors import Vectors


def multiply_adds(dtype: np.dtype, chains: int) -> Callable[[int, int], None]:
    """Run `chains` independent vector multiply-adds, `count` times, on the vectors at `data`."""

    @instruction()
    def spin(builder: ir.IRBuilder, data: ir.Value, count: ir.Value) -> None:
        vectors = Vectors(builder, dtype)
        places = [vectors.offset(data, chain, vectors.bytes) for chain in range(chains)]
        sums = [vectors.variable(vectors.load(place)) for place in places]
        factor = vectors.load(data)
        with vectors.loop(count):
            for total in sums:
                builder.store(vectors.multiply_add(builder.load(total), factor, factor), total)
        for total, place in zip(sums, places, strict=True):
            vectors.store(builder.load(total), place)

    def run(data: int, count: int) -> None:
        spin(data, count)

    return run
