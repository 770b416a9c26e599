"""From LLVM's intermediate form to an object file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from xpnn_kernels.cpu.target import host, llvm


class Handwritten(NamedTuple):
    """A kernel that is all intermediate form, and so compiles without Numba, in a tenth the time.

    `emit(builder, record, step)` writes its body.
    """

    emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], None]

    def object_code(self, symbol: str) -> bytes:
        module, integer = ir.Module(), ir.IntType(64)
        module.triple, module.data_layout = host().triple, str(host().data_layout)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [integer, integer]), symbol)
        builder = ir.IRBuilder(function.append_basic_block())
        self.emit(builder, *function.args)
        builder.ret_void()
        return assembled(llvm().parse_assembly(str(module)), symbol)


def assembled(module: Any, symbol: str) -> bytes:
    machine, options = host().machine(), llvm().create_pipeline_tuning_options(2)
    passes = llvm().create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    runtime = [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_", "Py"))]
    if runtime:
        raise TypeError(f"the kernel {symbol} may raise or allocate: it calls {runtime}")
    return machine.emit_object(module)
