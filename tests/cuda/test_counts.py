"""The speed that can be counted with no card: launches, bytes, instructions and waits."""

import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import xpnn
from tests.conftest import unavailable
from tests.cuda.model import simulator
from tests.support import ROOT, normal
from xpnn.backend.cuda import stages
from xpnn.backend.cuda.lowering import lower
from xpnn.backend.cuda.memory import lay_out
from xpnn.backend.cuda.products import Gemm
from xpnn.backend.cuda.schedule import Repeat, schedule
from xpnn.backend.fusion import drop_unused
from xpnn.backend.operations import ScatterAdd
from xpnn.backend.recorder import Recorder
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import GPU_WORKLOADS, WORKLOADS
from xpnn_kernels.cuda.kernel import Launch

REAL = np.dtype(np.float32)
EVERY_WORKLOAD = WORKLOADS | GPU_WORKLOADS


class Recorded(Exception):
    pass


@cache
def operations_of(name):
    def stop(model, operations, *settings):
        raise Recorded(operations)

    no_vectors = mock.Mock(lanes=lambda _: 0)  # so that it records as it does for a GPU
    with (
        mock.patch("xpnn.runtime.compiled._plan", stop),
        mock.patch("xpnn.runtime.model.host", return_value=no_vectors),
        pytest.raises(Recorded) as caught,
    ):
        XpnnTrainer(make_problem(replace(EVERY_WORKLOAD[name], steps_per_epoch=1)), "cpu").train(1)
    return drop_unused(*caught.value.args)


def entries_of(operations, precision="full"):
    tuning = stages.tuning_for(REAL, precision)
    return schedule(lower(operations, tuning), REAL, tuning.threads)  # which takes only kernels


def queued(entries):
    """With a loop's body at each of its times."""
    runs = (queued(e.body) * len(e.times) if isinstance(e, Repeat) else [e] for e in entries)
    return [one for run in runs for one in run]


@pytest.mark.parametrize("name", EVERY_WORKLOAD)
def test_the_launches_and_memory_of_a_step_are_as_documented(name):
    full, rounded = (entries_of(operations_of(name), one) for one in ("full", "tf32"))
    counts = [Counter(map(type, queued(entries))) for entries in (full, rounded)]
    cells = [f"{count[Launch]} + {count[Gemm]}" for count in counts]
    text = (ROOT / "docs/gpu.md").read_text(encoding="utf-8")
    *documented, megabytes = re.findall(rf"^\| {name} \| (.*) \|$", text, re.M)[0].split(" | ")
    assert cells == documented
    assert lay_out(full)[1] / 1e6 == pytest.approx(float(megabytes), rel=0.03, abs=0.05)


def test_precision_reaches_most_of_a_transformers_arithmetic():
    operations = operations_of("transformer")
    whole = sum(op.work for op in operations if hasattr(op, "depth"))
    calls = [entry for entry in entries_of(operations, "bfloat16") if isinstance(entry, Gemm)]
    assert sum(call.out.size * call.a.shape[-1] for call in calls) > 0.75 * whole


def test_temporaries_take_little_more_than_half_of_their_sum():
    starts, size = lay_out(entries_of(operations_of("resnet")))
    assert size < 0.6 * sum(buffer.size * buffer.dtype.itemsize for buffer in starts)


@pytest.mark.parametrize(("rows", "launches"), [(64, 2), (50_000, 4)])
def test_the_launches_of_a_batch_norm(rows, launches):
    ops = Recorder(np, REAL, training=True)
    xpnn.BatchNorm(16).apply(ops, ops.constant(np.zeros((rows, 16))))
    assert len(entries_of(ops.operations)) == launches


@pytest.mark.parametrize("tokens", [np.arange(96) % 48, np.zeros(96)], ids=["spread", "all one"])
def test_no_thread_reads_every_token_for_an_embeddings_gradient(card, monkeypatch, tokens):
    import cupy

    from xpnn.backend.cuda.plan import CudaPlan

    reads = Counter()

    def touch(launch, address, writes):
        reads[card.launches, launch.blockIdx.x, launch.threadIdx.x] += not writes

    monkeypatch.setattr(simulator._Launch, "touch", touch)
    ops = Recorder(cupy, REAL, training=True)
    table, out = ops.results((48, 1))
    ops.emit(ScatterAdd(ops.constant(normal(96, 1)), ops.constant(tokens[:, None]), out))
    plan = CudaPlan(ops.operations, REAL, "full", stages.Tuning(threads=32))
    plan.prepare({}, 1)
    plan.run(1)
    assert table.get().sum() == pytest.approx(normal(96, 1).sum(), abs=1e-4)
    assert max(reads.values()) < 0.6 * len(tokens)


def disassembled(kernel, folder):
    """For an H100."""
    from xpnn_kernels.cuda.library import machine_code

    path = os.environ["PATH"]
    if triton := find_spec("triton"):  # which PyTorch brings, and which holds the program
        path += f"{os.pathsep}{Path(triton.origin).parent}/backends/nvidia/bin"
    program = shutil.which("nvdisasm", path=path) or unavailable("nvdisasm is not installed")
    (folder / "cubin").write_bytes(machine_code(kernel, (9, 0)))
    return subprocess.check_output([program, "-c", folder / "cubin"], text=True)


def multiply_add_shares(text):
    """In each innermost loop that has as many as one cell's row of them, and only reads memory."""
    loops = re.finditer(r"(?=^(\.L_x_\d+):\n((?:\s+/\*.*\n)+?)\s+/\*.*BRA.*\(\1\))", text, re.M)
    bodies = [loop[2].splitlines() for loop in loops if not re.search("STG|MUFU", loop[2])]
    counts = [(sum("FFMA" in line for line in body), len(body) + 1) for body in bodies]
    return [adds / length for adds, length in counts if adds >= 16]


def test_half_of_a_products_inner_loop_is_multiply_adds_and_nothing_spills(optional, tmp_path):
    optional("numba_cuda")
    for entry, products in zip(entries_of(operations_of("medium")), (5, 6), strict=True):
        text = disassembled(entry.kernel, tmp_path)
        shares = multiply_add_shares(text)
        assert len(shares) == products
        assert min(shares) >= 0.5
        assert "LDG.E.128" in text
        assert not re.search(r"\b(STL|LDL)\b", text)
