"""The kernels as a GPU would get them: compiled by numba-cuda, for blocks of the real size."""

import ctypes
import re

import numpy as np
import pytest

import xpnn
from tests.cuda.model import native, simulated_card
from tests.cuda.networks import LAYERS, Case, assert_trains_as_on_the_cpu, dense
from tests.support import LOSSES, normal
from xpnn.backend.cuda import cublas
from xpnn_kernels.cuda import library
from xpnn_kernels.cuda.kernel import ENTRY, Call, Job, Pointer, launch_of

CAPABILITIES = [(8, 0), (9, 0)]
RAGGED = Case(dense("relu", 77, 45, 3), normal(67, 77), (3,), "cross_entropy", xpnn.Adam(0.01))


@pytest.fixture(autouse=True)
def _packages(optional):
    for name in ("cupy", "numba_cuda", "greenlet"):
        optional(name)


def assert_sound(kernel, dtype, capabilities=CAPABILITIES):
    from xpnn_kernels.cuda.compiler import assemble

    for capability in capabilities:
        ptx, _ = native.compiled(kernel, capability)
        assert f".target sm_{capability[0]}0" in ptx
        (header,) = re.findall(rf"\.entry {ENTRY}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
        # The model of the driver has checked that each launch passes this many int64s.
        assert re.findall(r"\.param \.(\w+)", header[0]) == ["u64"] * len(kernel.parameters)
        assert int(header[1]) == kernel.threads
        assert dtype == "float64" or ".f64" not in ptx
        # Nothing is called, or kept in slow local memory, or read past the block's own writes.
        assert not re.search(r"\.extern|\.local|\bcall\b|ld\.global\.nc", ptx)
        assert not re.search(r"\b(ld|st)\.(v\d\.)?[fbus]\d", ptx), "the kind of memory is unknown"
        assert assemble(ptx, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (RAGGED, "float32"),
        (RAGGED, "float64"),
        *((LAYERS[name], "float32") for name in list(LAYERS)[1:]),
    ],
    ids=["ragged", "ragged-float64", *list(LAYERS)[1:]],
)
def test_a_steps_kernels_assemble_and_their_compiled_code_is_right(case, dtype):
    kernels = set()

    def run(kernel, *launch):
        kernels.add(kernel)
        native.run(kernel, *launch)

    with simulated_card(threads=None, run_kernel=run):
        from xpnn.backend.cuda.driver import current_driver

        current_driver().is_checked = True
        assert_trains_as_on_the_cpu(case, 1, len(case.x), predicts=False, dtype=dtype)
    assert len(kernels) >= 2
    for kernel in kernels:
        is_first = case is RAGGED and dtype == "float32"
        assert_sound(kernel, dtype, CAPABILITIES if is_first else CAPABILITIES[1:])


def test_every_loss_and_update_rule_assembles():
    from xpnn_kernels.cuda.formulas import mapping
    from xpnn_kernels.expression import Operand, trace
    from xpnn_kernels.formulas import losses, updates

    real = np.dtype(np.float32)
    counts = {getattr(losses, name): (2, 1) for name in LOSSES}
    counts |= {updates.sum_of_squares: (1, 0), updates.clip_factor: (1, 1)}
    for optimizer in (xpnn.SGD(1, 0.5), xpnn.SGD(1, 0.5, True), xpnn.RMSprop()):
        rule = optimizer.rule
        counts[updates.with_l2(rule.formula)] = 2 + len(rule.state), rule.coefficients + 1
    calls = []
    for formula, (inputs, per_row) in counts.items():
        traced = trace(formula, (Operand(real, False),) * inputs + (Operand(real, True),) * per_row)
        operands = [(Pointer(real, n), 1, 1) for n in range(inputs + per_row + len(traced.outputs))]
        calls.append(Call(mapping(traced), 1, 0, tuple(operands), 512))
    assert_sound(launch_of([Job((1, 1), (1, 1), calls)], real, 512).kernel, "float32")


def test_a_gather_of_every_dtype_assembles():
    real, indices = np.dtype(np.float64), (Pointer(np.dtype(np.int64), 0), 1, 1)
    sources = [(Pointer(np.dtype(code), 0), 1, 1) for code in "bBhHiIqQfd"]
    calls = [
        Call("copies.gather", 1, 0, (one, indices, (Pointer(real, 1), 1, 1))) for one in sources
    ]
    calls.append(calls[3]._replace(routine="copies.gather_halves"))
    assert_sound(launch_of([Job((1, 1), (1, 1), calls)], real, 256).kernel, "float64")


def test_machine_code_is_compiled_once_for_each_card(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    real = np.dtype(np.float32)
    arguments = (
        (Pointer(real, 0), 1, 1),
        (Pointer(np.dtype(np.int64), 1), 1, 1),
        (Pointer(real, 2), 1, 1),
    )
    kernel = launch_of(
        [Job((1, 1), (1, 1), [Call("copies.gather", 1, 0, arguments)])], real, 512
    ).kernel
    codes = [library.machine_code(kernel, capability) for capability in CAPABILITIES]
    assert codes[0] != codes[1]
    assert all(code.startswith(b"\x7fELF") and ENTRY.encode() in code for code in codes)
    monkeypatch.delattr(library, "ptx_of")
    assert [library.machine_code(kernel, capability) for capability in CAPABILITIES] == codes


def test_numbas_debugging_settings_change_no_kernel(monkeypatch):
    from numba import config

    from xpnn_kernels.cuda.compiler import cuda, routine, to_ptx

    def ptx():
        @routine
        def element(values, index):
            return values[index]

        def kernel(out):
            scratch = cuda.shared.array(4, np.float32)
            scratch[cuda.threadIdx.x] = out[0]
            out[1] = element(scratch, cuda.blockIdx.x)

        text = to_ptx(kernel, [np.dtype(np.float32)], 4, CAPABILITIES[0])
        return re.findall(r"^\t([a-z][\w.]*)", text, re.MULTILINE)  # the instructions

    usual = ptx()
    for name in ("DISABLE_JIT", "BOUNDSCHECK", "CUDA_DEBUGINFO_DEFAULT"):
        monkeypatch.setattr(config, name, 1)
    assert ptx() == usual
    assert "st.global.f32" in usual


def test_the_real_cublas_loads_and_its_status_is_checked():
    with pytest.raises(xpnn.DeviceError, match="cublasSetStream_v2 failed: CUBLAS_STATUS_NOT_INIT"):
        cublas._call("cublasSetStream_v2", None, 0)


def test_the_cublas_signatures_are_those_of_its_header(optional):
    folder = optional("cuda.pathfinder").find_nvidia_header_directory("cublas")
    with open(f"{folder}/cublas_api.h") as file:
        header = file.read()
    by_value = {"size_t": ctypes.c_size_t, "long long int": ctypes.c_longlong}
    by_value |= dict.fromkeys(["cublasHandle_t", "cudaStream_t"], ctypes.c_void_p)
    for name, declared in cublas.SIGNATURES.items():
        (listed,) = re.findall(rf"CUBLASWINAPI\s+{name}\((.*?)\);", header, re.DOTALL)
        kinds = [parameter.strip().rpartition(" ")[0] for parameter in listed.split(",")]
        wanted = [
            ctypes.c_void_p if "*" in kind else by_value.get(kind, ctypes.c_int) for kind in kinds
        ]
        assert [*map(ctypes.sizeof, declared)] == [*map(ctypes.sizeof, wanted)], name
    for name, number in (("32F", "full"), ("32F_FAST_TF32", "tf32"), ("32F_FAST_16BF", "bfloat16")):
        assert f"CUBLAS_COMPUTE_{name} = {cublas._COMPUTE_32F[number]}," in header
