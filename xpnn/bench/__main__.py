"""`python -m xpnn.bench`: run the races and print their reports."""

import json
import platform
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version

from xpnn.backend.threads import thread_limit
from xpnn.bench import sweep
from xpnn.bench.arguments import INTERFACES, TABLES, Options, parse_arguments
from xpnn.bench.contenders import all_contenders
from xpnn.bench.crossover import climb, format_crossover
from xpnn.bench.problem import Problem, make_problem
from xpnn.bench.race import race
from xpnn.bench.report import Report, format_report, summarise
from xpnn.bench.worker import Workers
from xpnn.bench.workloads import Workload
from xpnn_kernels.cpu.peak import measure_peak

LEGEND = (
    "us/step: median of the rounds. spread: slowest less fastest round, over the median.\n"
    "vs: speed as a multiple of the fastest peer's. loss: over the training rows, at the end."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any contender failed."""
    argv = sys.argv[1:] if argv is None else argv
    if INTERFACES in argv:
        from xpnn.bench.interfaces.__main__ import main as time_interfaces  # loads scikit-learn

        return time_interfaces([word for word in argv if word != INTERFACES])
    if TABLES in argv:
        from xpnn.bench.tables.__main__ import main as race_on_tables  # loads pandas

        return race_on_tables([word for word in argv if word != TABLES])
    options = parse_arguments(argv)
    if not options.rounds:
        return _compile_all(options)
    threads = thread_limit()
    peak_flops = measure_peak(options.workloads[0].dtype, threads)
    versions = _versions(options)
    if not options.json:
        print(f"{platform.machine()}, {threads} threads, peak {peak_flops / 1e9:,.0f} GFLOP/s")
        print(", ".join(f"{package} {number}" for package, number in versions.items()))
        if options.not_installed:
            print(f"Not installed: {', '.join(options.not_installed)}")
        if options.not_asked_for:
            print(f"Left out: {', '.join(options.not_asked_for)}")
        if options.workloads[0].precision == "bfloat16":
            print("Ratios are to the fastest float32 peer. Those named -bf16 are shown beside it.")
        print(f"\n{sweep.HEADING}" if options.is_sweep else LEGEND, flush=True)

    reports = _race_all(options, peak_flops)
    verdict = sweep.judge(reports) if options.is_sweep else None
    if options.is_sweep and not options.json:
        print(f"\n{sweep.format_verdict(verdict)}")

    rungs = []
    if options.crossover:
        on_cpu, on_gpu, *_ = all_contenders(options.device)
        rungs = climb(on_cpu, on_gpu, options.workloads[0], options.rounds)
        if not options.json:
            print(f"\n{format_crossover(rungs)}")

    if options.json:
        document = {
            "machine": platform.machine(),
            "threads": threads,
            "versions": versions,
            "not_installed": options.not_installed,
            "not_asked_for": options.not_asked_for,
            "sweep": verdict and asdict(verdict),
            "reports": [asdict(report) for report in reports],
            "crossover": [asdict(rung) for rung in rungs],
        }
        print(json.dumps(document, indent=2))
    failed = any(row.error for report in reports for row in report.results)
    return int(failed or any(rung.speedup is None for rung in rungs))


def _problem(workload: Workload, options: Options) -> Problem:
    try:
        return make_problem(workload, options.data_folder)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read the data: {error}")


def _compile_all(options: Options) -> int:
    failed = False
    with closing(Workers()) as workers:
        for workload in options.workloads:
            results = race(_problem(workload, options), options.contenders, 0, workers)
            errors = [f"{one.contender.name} failed: {one.error}" for one in results if one.error]
            print(f"{workload.name}: {'; '.join(errors) or 'compiled'}", flush=True)
            failed |= bool(errors)
    return int(failed)


def _race_all(options: Options, peak_flops: float) -> list[Report]:
    reports = []
    with closing(Workers()) as workers:
        for workload in options.workloads:
            problem = _problem(workload, options)
            results = race(problem, options.contenders, options.rounds, workers)
            reports.append(report := summarise(problem, results, peak_flops))
            if not options.json:
                text = (
                    sweep.format_shape(report) if options.is_sweep else f"\n{format_report(report)}"
                )
                print(text, flush=True)
    return reports


def _versions(options: Options) -> dict[str, str]:
    optional = [package for contender in options.contenders for package in contender.requires]
    packages = ["xpnn", "numba", "numpy", "scikit-learn", *optional]
    return {package: version(package) for package in packages}


if __name__ == "__main__":
    sys.exit(main())
