"""What only a real card can show."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.cuda.networks import LAYERS, assert_trains_as_on_the_cpu, host_weights
from tests.support import fit, mlp, regression
from xpnn.backend.arrays import as_real_array
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import GPU_WORKLOADS, WORKLOADS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]
EVERY_WORKLOAD = WORKLOADS | GPU_WORKLOADS


def test_a_first_step():
    """Launched, then captured, then replayed."""
    import cupy

    print(f"CuPy {cupy.__version__}, sm_{cupy.cuda.Device(0).compute_capability}")
    print(*(f"{name} {version(name)}" for name in ("numpy", "numba", "numba-cuda")), sep=", ")
    assert_trains_as_on_the_cpu(LAYERS["dense"], epochs=3, predicts=False)


@pytest.mark.parametrize("name", EVERY_WORKLOAD)
def test_twenty_steps_of_each_workload_match_the_cpu(name):
    """By SGD, since Adam turns the rounding of a gradient near zero into a whole step."""
    # In float32 even the CPU's two paths drift nearly this far apart on the residual network.
    dtype = "float64" if name == "resnet" else "float32"
    workload = replace(EVERY_WORKLOAD[name], steps_per_epoch=4, optimizer="sgd", dtype=dtype)
    problem = make_problem(workload)
    trainers = XpnnTrainer(problem, "cuda"), XpnnTrainer(problem, "cpu")
    for trainer in trainers:
        trainer.train(5)
    weights = (host_weights(trainer.network) for trainer in trainers)
    assert_allclose(*weights, atol=1e-4, equal_nan=False)


def test_cuda_tensors_enter_with_no_copy(torch):
    import cupy

    x, y = (torch.tensor(one, dtype=torch.float32, device="cuda") for one in regression())
    assert as_real_array(x, "x").data.ptr == x.data_ptr()
    nets = mlp(device="cuda"), mlp(device="cpu")
    for net in nets:
        fit(net, x, y)
    on_card, on_host = (net.predict(x) for net in nets)
    assert (type(on_card), type(on_host)) == (cupy.ndarray, np.ndarray)
    assert_allclose(on_card.get(), on_host, atol=1e-4)


def test_on_a_stream_of_the_users():
    import cupy

    nets = mlp(device="cuda"), mlp(device="cpu")
    with cupy.cuda.Stream(non_blocking=True):
        for net in nets:
            fit(net, *regression(), epochs=4)
    assert_allclose(*map(host_weights, nets), atol=1e-4, equal_nan=False)


def test_a_full_card_leaves_the_network_usable():
    import cupy

    net, pool = mlp(4, 4096, 2, device="cuda"), cupy.get_default_memory_pool()
    x, y = regression(rows=20_000)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + (100 << 20))
    try:
        with pytest.raises(xpnn.DeviceError, match=r"allocating [\d,]+ bytes"):
            fit(net, x, y, 1, len(x))
        assert np.isfinite(fit(net, x, y, 1, 32).loss).all()
    finally:
        pool.set_limit(size=0)


def test_the_benchmarks_contenders_all_reach_one_loss():
    line = (
        "-m xpnn.bench --device cuda --widths 5-8-3 --batch 4 --steps-per-epoch 10 --no-shuffle "
        "--rounds 1 --json"
    )
    (report,) = json.loads(subprocess.check_output([sys.executable, *line.split()]))["reports"]
    losses = [row["loss"] for row in report["results"]]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-4)
    assert losses[0] < report["initial_loss"]
