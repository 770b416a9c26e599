"""The size of network at which a GPU starts to beat the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xpnn.bench.contenders import Contender
from xpnn.bench.problem import make_problem
from xpnn.bench.race import race
from xpnn.bench.report import summarise
from xpnn.bench.workloads import Workload, with_fitting_epoch

# Hidden width and batch size. Each step has four to eight times the arithmetic of the last.
SIZES = ((16, 16), (32, 32), (64, 64), (128, 128), (256, 256), (512, 512))


@dataclass
class Rung:
    """One size's seconds a step, which are None where that device failed."""

    workload: Workload
    cpu_seconds: float | None
    gpu_seconds: float | None

    @property
    def speedup(self) -> float | None:
        if self.cpu_seconds is None or self.gpu_seconds is None:
            return None
        return self.cpu_seconds / self.gpu_seconds


def climb(cpu: Contender, gpu: Contender, like: Workload, rounds: int) -> list[Rung]:
    """Race the two at each size, in the dtype and precision of `like`."""
    rungs = []
    for width, batch_size in SIZES:
        shape = Workload(f"width {width}", (64, width, width, 10), batch_size)
        workload = replace(with_fitting_epoch(shape), dtype=like.dtype, precision=like.precision)
        problem = make_problem(workload)
        on_cpu, on_gpu = summarise(problem, race(problem, [cpu, gpu], rounds), 1.0).results
        rungs.append(Rung(workload, on_cpu.step_seconds, on_gpu.step_seconds))
    return rungs


def first_lasting_win(rungs: Sequence[Rung]) -> Rung | None:
    """The smallest size from which the GPU wins at every size."""
    found = None
    for rung in reversed(rungs):
        if rung.speedup is None or rung.speedup <= 1:
            break
        found = rung
    return found


def format_crossover(rungs: Sequence[Rung]) -> str:
    def micro(seconds: float | None) -> str:
        return "failed" if seconds is None else f"{seconds * 1e6:,.1f}"

    rows = [("widths", "batch", "cpu us/step", "gpu us/step", "speed-up")]
    rows += [
        (
            "-".join(map(str, rung.workload.widths)),
            str(rung.workload.batch_size),
            micro(rung.cpu_seconds),
            micro(rung.gpu_seconds),
            "-" if rung.speedup is None else f"{rung.speedup:.2f}x",
        )
        for rung in rungs
    ]
    win = first_lasting_win(rungs)
    verdict = (
        "The GPU does not win at the largest of these sizes."
        if win is None
        else f"The GPU wins from {win.workload.name} at batch {win.workload.batch_size}: "
        f"{win.workload.flops_per_step / 1e6:,.1f} MFLOP a step."
    )
    table = ["  {:<16} {:>6} {:>12} {:>12} {:>9}".format(*row) for row in rows]
    return "\n".join(["xpnn on the CPU and on the GPU, by size", *table, verdict])
