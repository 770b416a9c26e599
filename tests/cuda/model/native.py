"""Running on the processor the very LLVM IR that Numba hands to NVIDIA's compiler.

The simulator runs Python, so it cannot show what Numba makes of the types. This can, and is quick
enough for blocks of their real size.
"""

import ctypes
import re
from functools import cache
from unittest import mock

import llvmlite.binding as llvm

from tests.cuda.model.blocks import barrier, run_block
from xpnn_kernels.cuda import library

_REGISTERS = {"tid.x": ctypes.c_int32(), "ctaid.x": ctypes.c_int32()}

_barrier = ctypes.CFUNCTYPE(None)(barrier)


@cache
def compiled(kernel, capability):
    """Its PTX, and the modules of IR that it was made from."""
    from numba.cuda.cudadrv import nvvm

    with mock.patch.object(nvvm, "compile_ir", wraps=nvvm.compile_ir) as spy:
        ptx = library.ptx_of(kernel, capability)
    return ptx, spy.call_args.args[0]


def _for_host(text):
    def register(match):
        if match[1] not in _REGISTERS:
            return "add i32 0, 0"
        return (
            f"load volatile i32, ptr inttoptr (i64 {ctypes.addressof(_REGISTERS[match[1]])} to ptr)"
        )

    text = re.sub(r'^(target |!nvvm|@"llvm.used"|declare .*sreg).*$', "", text, flags=re.MULTILINE)
    text = re.sub(r'call i32 @"llvm.nvvm.read.ptx.sreg.([a-z.]+)"\(\)', register, text)
    return text.replace("llvm.nvvm.barrier0", "model_barrier").replace('@"__nv_', '@"')


@cache
def _function(kernel):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.add_symbol("model_barrier", ctypes.cast(_barrier, ctypes.c_void_p).value)
    module, *others = (llvm.parse_assembly(_for_host(text)) for text in compiled(kernel, (9, 0))[1])
    name = next(function.name for function in module.functions if not function.is_declaration)
    for other in others:
        module.link_in(other)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kernel.parameters))
    return signature(engine.get_function_address(name)), engine


def run(kernel, blocks, threads, arguments):
    """Blocks and threads go from last to first, which is the simulator's order reversed."""
    function, _ = _function(kernel)
    values = [one if isinstance(one, int) else one.address for one in arguments]

    def on_turn(thread, barriers):
        _REGISTERS["tid.x"].value = thread

    for block in reversed(range(blocks)):
        _REGISTERS["ctaid.x"].value = block
        run_block(lambda: function(*values), range(threads)[::-1], on_turn)
