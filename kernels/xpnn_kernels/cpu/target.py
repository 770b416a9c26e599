"""The processor that kernels are compiled for, and the tile shape that suits it."""

import os
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np

_PROBE = """
define void @probe(ptr %p) {
  %v = load <16 x float>, ptr %p
  %w = fadd <16 x float> %v, %v
  store <16 x float> %w, ptr %p
  ret void
}"""


_importing = threading.Lock()

if hasattr(os, "register_at_fork"):  # a child would wait forever for a half-imported module
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


def llvm() -> ModuleType:
    """llvmlite's binding, which takes as long to import as the rest of xpnn."""
    with _importing:
        import llvmlite.binding

    return llvmlite.binding


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_mask_registers(self) -> bool:
        """Whether a partial load costs no more than a whole one."""
        return self.vector_bytes == 64

    @property
    def has_bfloat16(self) -> bool:
        return self.vector_bytes == 64 and "+avx512bf16" in self.features.split(",")

    def tile_rows(self, vectors: int) -> int:
        """A narrow tile is taller, so that it has enough sums to hide their latency."""
        return 6 if vectors == self.tile_vectors else 8

    @property
    def tile_vectors(self) -> int:
        """With six rows, 24 sums of 32 registers or 12 of 16: the rest hold the operands."""
        return self.registers // 8

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    @cached_property
    def data_layout(self) -> Any:
        return llvm().create_target_data(str(self.machine().target_data))

    def machine(self) -> Any:
        return _machine(self.triple, self.cpu, self.features)


def _machine(triple: str, cpu: str, features: str) -> Any:
    return llvm().Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


@cache
def host() -> Target:
    """This machine, or the processor that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    llvm().initialize_native_target()
    llvm().initialize_native_asmprinter()
    triple = llvm().get_process_triple()
    named = os.environ.get("NUMBA_CPU_NAME")
    cpu = named or llvm().get_host_cpu_name()
    features = os.environ.get(
        "NUMBA_CPU_FEATURES", "" if named else llvm().get_host_cpu_features().flatten()
    )
    # LLVM knows what each name implies; the registers that it picks show the vector width.
    assembly = _machine(triple, cpu, features).emit_assembly(llvm().parse_assembly(_PROBE))
    vector_bytes = 64 if "zmm" in assembly else 32 if "ymm" in assembly else 16
    registers = 16 if triple.startswith("x86_64") and vector_bytes < 64 else 32
    return Target(triple, cpu, features, vector_bytes, registers)
