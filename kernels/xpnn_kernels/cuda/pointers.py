"""Pointer arithmetic and wide loads, which Numba lacks.

Each has a body in Python too, which says what it means, and runs where kernels are simulated.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from xpnn_kernels.cuda.compiler import intrinsic, overload, types

_GLOBAL_MEMORY = 1  # its address space


def advanced(pointer: Any, count: int) -> Any:
    """A loop that moves a pointer costs less than one that works each address out of an index."""
    return pointer + count


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], arguments[1:])

    return pointer(pointer, types.int64), generate


@overload(advanced, jit_options={"forceinline": True})
def _(pointer, count):  # type: ignore[no-untyped-def]
    return lambda pointer, count: _advance(pointer, count)


def _loader(count: int) -> Callable[[Any, int], tuple[Any, ...]]:
    """Of `count` neighbours in one instruction. Their address is a multiple of all their bytes."""

    def load(pointer: Any, index: int) -> tuple[Any, ...]:
        return tuple(pointer[index : index + count])

    @intrinsic
    def instruction(_: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = ir.VectorType(context.get_value_type(pointer.dtype), count)
            address = builder.bitcast(builder.gep(arguments[0], arguments[1:]), vector.as_pointer())
            # Said outright, since the compiler loses track of a pointer that a loop moves.
            address = builder.addrspacecast(address, vector.as_pointer(_GLOBAL_MEMORY))
            loaded = builder.load(address, align=count * pointer.dtype.bitwidth // 8)
            elements = [builder.extract_element(loaded, ir.IntType(32)(n)) for n in range(count)]
            return context.make_tuple(builder, signature.return_type, elements)

        return types.UniTuple(pointer.dtype, count)(pointer, types.int64), generate

    @overload(load, jit_options={"forceinline": True})
    def _(pointer, index):  # type: ignore[no-untyped-def]
        return lambda pointer, index: instruction(pointer, index)

    return load


load_one, load_two, load_four = map(_loader, (1, 2, 4))
