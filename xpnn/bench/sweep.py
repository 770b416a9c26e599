"""A seeded draw of shapes that nobody tuned for, and how xpnn does over all of them."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

from xpnn.bench import layers, networks
from xpnn.bench.report import Report, Row, describe
from xpnn.bench.workloads import ACTIVATIONS, HALF_ZEROS, LEARNING_RATES, LOSSES, NO_ZEROS, Workload

FAMILIES = ("dense", "convnet", "deep", "transformer", "dense", "lstm", "dense", "resnet")
# Embeddings give no zeros. With a third of the other shapes, they make half of the sweep.
EMBEDDED = ("transformer", "lstm")
MOST_FLOPS = 2 * 10**9

# An epoch should take a slow peer about this long, going by these rough costs.
EPOCH_SECONDS = 0.04
LAYER_SECONDS = 30e-6
FLOPS_PER_SECOND = 100e9


def draw_workloads(count: int, seed: int) -> list[Workload]:
    """A longer sweep starts with the shapes of a shorter one."""
    random = Random(seed)
    workloads = []
    for number, (family, inputs) in enumerate(islice(_kinds(), count), start=1):
        while (workload := _draw(family, inputs, random)).flops_per_step > MOST_FLOPS:
            pass
        calls = len(list(layers.leaves(workload.architecture.layers)))
        seconds = calls * LAYER_SECONDS + workload.flops_per_step / FLOPS_PER_SECOND
        steps = max(2, round(EPOCH_SECONDS / seconds))
        name = f"{number} {family}"
        workloads.append(replace(workload, name=name, steps_per_epoch=steps, inputs=inputs))
    return workloads


def _kinds() -> Iterator[tuple[str, str]]:
    """Each shape's family and inputs. Every lap starts the inputs one further on."""
    for lap in itertools.count():
        inputs = islice(cycle((NO_ZEROS, HALF_ZEROS, HALF_ZEROS)), lap % 3, None)
        for family in FAMILIES:
            yield family, NO_ZEROS if family in EMBEDDED else next(inputs)


def _draw(family: str, inputs: str, random: Random) -> Workload:
    def size(least: int, most: int) -> int:
        """Each doubling is as likely as the next."""
        return int(math.exp(random.uniform(math.log(least), math.log(most + 1))))

    activation, optimizer = random.choice(ACTIVATIONS), random.choice(list(LEARNING_RATES))
    if (activation, inputs) == ("relu", NO_ZEROS):  # which would make some
        activation = "tanh"
    if family in ("dense", "deep"):
        hidden = [size(8, 1024) for _ in range(random.randint(1, 3))]
        if family == "deep":
            hidden = [size(4, 64)] * random.randint(6, 16)
        widths = size(2, 1024), *hidden, size(1, 100)
        loss = "mse" if widths[-1] == 1 else random.choice(LOSSES)
        return Workload(
            family, widths, size(1, 512), activation=activation, loss=loss, optimizer=optimizer
        )

    side = random.randint(16, 36)
    image = random.choice((1, 3)), side, side
    if family == "convnet":
        kernel = random.randint(2, 7)
        channels = [size(3, 48) for _ in range(2 if side > 3 * kernel else 1)]
        network = networks.convnet(image, channels, kernel, size(16, 200), activation)
    elif family == "resnet":
        channels = sorted(size(4, 64) for _ in range(random.randint(1, 3)))
        network = networks.resnet(image, channels, random.choice((3, 3, 5)), activation)
    elif family == "transformer":
        heads, blocks = random.randint(1, 8), random.randint(1, 3)
        network = networks.transformer(size(8, 128), heads * size(4, 32), heads, blocks, activation)
    else:
        network = networks.lstm(size(8, 100), size(8, 128), size(8, 256))
    return Workload(family, (), size(1, 128), optimizer=optimizer, network=network)


@dataclass
class Verdict:
    """Over the shapes that xpnn and all its peers finished."""

    shapes: int
    worst: float
    worst_workload: str
    geometric_mean: float
    geometric_mean_by_inputs: dict[str, float]
    not_counted: list[str]


def _own_row(report: Report) -> Row | None:
    """On the GPU, if xpnn ran there too."""
    return next((row for row in reversed(report.results) if row.contender == "xpnn"), None)


def judge(reports: Sequence[Report]) -> Verdict | None:
    """A peer that failed might have been the fastest, so its shape has no ratio to count."""
    ratios, by_inputs, not_counted = {}, dict[str, list[float]](), []
    for report in reports:
        if (ratio := _ratio(report)) is None:
            not_counted.append(report.workload.name)
        else:
            ratios[report.workload.name] = ratio
            by_inputs.setdefault(report.workload.inputs, []).append(ratio)
    if not ratios:
        return None
    worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean
    means = {inputs: mean(some) for inputs, some in by_inputs.items()}
    return Verdict(len(ratios), ratios[worst], worst, mean(ratios.values()), means, not_counted)


def _ratio(report: Report) -> float | None:
    own = _own_row(report)
    if own is None or any(row.error for row in report.results):
        return None
    return own.ratio_to_fastest_peer


def _line(name: str, ratio: str, own: str, peer: str, losses: str, shape: str) -> str:
    return f"{name:<15} {ratio:>7} {own:>9} {peer:>22} {losses:>15}  {shape}"


HEADING = _line("shape", "vs", "us/step", "fastest peer", "loss, peer's", "")


def format_shape(report: Report) -> str:
    own = _own_row(report)
    peer = next((row for row in report.results if row.contender == report.fastest_peer), None)
    times = [
        f"{row.step_seconds * 1e6:,.1f}" if row and row.step_seconds else "-" for row in (own, peer)
    ]
    losses = ["-" if row is None or row.loss is None else f"{row.loss:.4f}" for row in (own, peer)]
    line = _line(
        report.workload.name,
        f"{ratio:.2f}x" if (ratio := _ratio(report)) else "-",
        times[0],
        f"{report.fastest_peer or ''} {times[1]}",
        ", ".join(losses),
        describe(report.workload),
    )
    failures = [f"  * {row.contender} failed: {row.error}" for row in report.results if row.error]
    return "\n".join([line, *failures])


def format_verdict(verdict: Verdict | None) -> str:
    if verdict is None:
        return "No ratios: xpnn and all its peers must finish a shape."
    lines = [
        f"Over {verdict.shapes} shapes: worst {verdict.worst:.2f}x ({verdict.worst_workload}), "
        f"geometric mean {verdict.geometric_mean:.2f}x",
        *(f"  with {kind}: {mean:.2f}x" for kind, mean in verdict.geometric_mean_by_inputs.items()),
    ]
    if verdict.not_counted:
        lines.append(f"Not counted, for want of a contender: {', '.join(verdict.not_counted)}")
    return "\n".join(lines)
