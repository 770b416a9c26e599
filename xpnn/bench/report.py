"""Turns a race's times into figures, and those into a table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from xpnn.bench.problem import Problem, training_loss
from xpnn.bench.race import Result
from xpnn.bench.workloads import AS_THEY_COME, Workload


@dataclass
class Row:
    """One contender's figures, which are None if it failed."""

    contender: str
    device: str
    variant: str | None
    notes: list[str]
    error: str | None
    round_step_seconds: list[float] = field(default_factory=list)
    step_seconds: float | None = None
    spread: float | None = None
    ratio_to_fastest_peer: float | None = None
    share_of_peak: float | None = None
    loss: float | None = None


@dataclass
class Report:
    workload: Workload
    data: str
    initial_loss: float
    peak_flops: float
    fastest_peer: str | None
    results: list[Row]


def summarise(problem: Problem, results: Sequence[Result], peak_flops: float) -> Report:
    peer_seconds = {
        result.contender.name: statistics.median(result.step_seconds)
        for result in results
        if result.contender.is_peer and result.error is None
    }
    fastest_peer = min(peer_seconds, key=peer_seconds.__getitem__, default=None)
    rows = []
    for result in results:
        contender, times = result.contender, result.step_seconds
        row = Row(contender.name, contender.device, result.variant, [*result.notes], result.error)
        rows.append(row)
        if result.error is not None:
            continue
        row.round_step_seconds = times
        row.step_seconds = median = statistics.median(times)
        row.spread = (max(times) - min(times)) / median
        if contender.device == "cpu":
            row.share_of_peak = problem.workload.flops_per_step / median / peak_flops
        if fastest_peer is not None:
            row.ratio_to_fastest_peer = peer_seconds[fastest_peer] / median
        if result.loss is not None and math.isfinite(result.loss):
            row.loss = result.loss
        else:
            row.notes.append("diverged")
    initial_loss = training_loss(problem, problem.initial_parameters)
    return Report(problem.workload, problem.data_name, initial_loss, peak_flops, fastest_peer, rows)


def describe(workload: Workload) -> str:
    precision = "" if workload.precision == "full" else f" with {workload.precision} products"
    inputs = "" if workload.inputs == AS_THEY_COME else f", {workload.inputs}"
    return (
        f"{workload.architecture.description}, {workload.loss}, {workload.optimizer}, "
        f"batch {workload.batch_size}, {workload.dtype}{precision}{inputs}"
    )


def format_report(report: Report) -> str:
    workload = report.workload
    ratio_title = f"vs {report.fastest_peer or 'peer'}"
    lines = [
        f"{workload.name}: {describe(workload)}",
        f"{workload.rows:,} rows of {report.data}, {workload.steps_per_round:,} steps a round, "
        f"initial loss {report.initial_loss:.4f}",
        _table_line("contender", "us/step", "spread", ratio_title, "of peak", "loss", "variant"),
        *map(_format_row, report.results),
        *(f"  * {row.contender}: {note}" for row in report.results for note in row.notes),
    ]
    return "\n".join(lines)


def _format_row(row: Row) -> str:
    name = f"{row.contender} ({row.device})"
    if row.step_seconds is None:
        return f"  {name:<24} failed: {row.error}"
    return _table_line(
        name,
        f"{row.step_seconds * 1e6:,.1f}",
        f"{row.spread:.0%}",
        "-" if row.ratio_to_fastest_peer is None else f"{row.ratio_to_fastest_peer:.2f}x",
        "-" if row.share_of_peak is None else f"{row.share_of_peak:.1%}",
        "-" if row.loss is None else f"{row.loss:.4f}",
        row.variant or "",
    )


def _table_line(
    name: str, step: str, spread: str, ratio: str, peak: str, loss: str, variant: str
) -> str:
    return f"  {name:<24} {step:>9} {spread:>7} {ratio:>16} {peak:>8} {loss:>8}  {variant}"
