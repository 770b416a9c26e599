"""What kernels need of the machine and Numba lacks: raw memory, atomics, waiting, FPU modes."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.vectors import I32, I64, Vectors, call, scalar_type

VOID = ir.VoidType()


def instruction(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *integers)`, which writes IR, into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        signature = inspect.signature(emit)
        count = len(signature.parameters) - 1

        def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
            return emit(builder, *args)

        def typer(*_: Any) -> Any:
            return result(*[types.int64] * count), generate

        typer.__signature__ = signature  # type: ignore[attr-defined]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def record_reader(layout: np.dtype) -> Any:
    """Makes `record_at(address)`, a view whose fields a kernel can read and set by name."""

    @instruction(numba.from_dtype(layout))
    def record_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, ir.ArrayType(ir.IntType(8), layout.itemsize).as_pointer())

    return record_at


def scalar_reader(dtype: np.dtype) -> Any:
    @instruction(numba.from_dtype(dtype))
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(builder.inttoptr(address, scalar_type(dtype).as_pointer()), align=1)

    return read


def scalar_writer(dtype: np.dtype) -> Any:
    """Makes `write(address, value)`, which converts the value to that dtype."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], scalar_type(dtype).as_pointer()), align=1)

    @intrinsic
    def write(context: Any, address: Any, value: Any) -> Any:
        return types.void(types.int64, numba.from_dtype(dtype)), generate

    return write


def _integer_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


read_integer = scalar_reader(np.dtype(np.int64))


@instruction()
def write_integer(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, _integer_at(builder, address))


@instruction(types.int64)
def acquire(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Read an integer, and see all that was written before it was released."""
    return builder.load_atomic(_integer_at(builder, address), "acquire", 8)


@instruction()
def release(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, _integer_at(builder, address), "release", 8)


@instruction(types.boolean)
def swap_if(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Atomically replace `old` by `new`, and say whether `old` was there."""
    outcome = builder.cmpxchg(_integer_at(builder, address), old, new, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@instruction()
def run_kernel(builder: ir.IRBuilder, kernel: ir.Value, record: ir.Value, step: ir.Value) -> None:
    function = builder.inttoptr(kernel, ir.FunctionType(VOID, [I64, I64]).as_pointer())
    builder.call(function, [record, step])


@instruction()
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    Vectors(builder, np.dtype(np.float32)).prefetch(address)


@instruction()
def pause(builder: ir.IRBuilder) -> None:
    if host().is_x86:
        call(builder, "llvm.x86.sse2.pause", VOID)
    else:
        call(builder, "llvm.aarch64.isb", VOID, I32(15))


@instruction()
def yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "xpnn_yield", I32)


@instruction()
def nap(builder: ir.IRBuilder) -> None:
    """Sleep for the shortest time that the system offers."""
    call(builder, "xpnn_sleep", I32, I32(1))


FLUSH_SUBNORMALS = 0x8040 if host().is_x86 else 1 << 24


@instruction(types.int64)
def float_mode(builder: ir.IRBuilder) -> ir.Value:
    if not host().is_x86:
        return call(builder, "llvm.aarch64.get.fpcr", I64)
    slot = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", VOID, slot)
    return builder.zext(builder.load(slot), I64)


@instruction()
def set_float_mode(builder: ir.IRBuilder, mode: ir.Value) -> None:
    if host().is_x86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode, I32))
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, slot)
    else:
        call(builder, "llvm.aarch64.set.fpcr", VOID, mode)
