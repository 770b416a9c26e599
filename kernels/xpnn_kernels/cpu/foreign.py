"""A kernel that calls another library's C function, such as MPI's all-reduce."""

from collections.abc import Callable

from llvmlite import ir

from xpnn_kernels.cpu.machine import VOID, instruction
from xpnn_kernels.cpu.vectors import I64


def call_c(count: int) -> Callable[[int, int], None]:
    """Its record is a table of int64: the function's address, then `count` arguments.

    They may be pointers or integers of any width, since 64-bit calling conventions pass all of
    those alike. The result is ignored.
    """

    @instruction()
    def call(builder: ir.IRBuilder, table: ir.Value) -> None:
        entries = builder.inttoptr(table, I64.as_pointer())
        function, *arguments = (
            builder.load(builder.gep(entries, [I64(index)])) for index in range(count + 1)
        )
        kind = ir.FunctionType(VOID, [I64] * count).as_pointer()
        builder.call(builder.inttoptr(function, kind), arguments)

    def run(record: int, step: int) -> None:
        call(record)

    return run
