"""python -m xpnn.bench.distributed"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xpnn.bench.distributed.launch import LOCAL_ONLY, local_launcher
from xpnn.bench.environment import HANDICAPS

WORKLOADS = "tabular", "default", "medium", "wide"

_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m xpnn.bench.distributed",
        description="Time a training step on ranks of one thread each, on this machine.",
    )
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", default=os.environ.get("XPNN_DATA"), help="else it is synthetic")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    arguments = parser.parse_args(argv)
    if not set(arguments.workloads) <= set(WORKLOADS) or arguments.rounds < 1:
        parser.error(f"choose workloads from {', '.join(WORKLOADS)}, and at least one round")
    return arguments


def _measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    environment = {name: value for name, value in os.environ.items() if name not in HANDICAPS}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        settings = vars(arguments) | {"results": str(results), "rendezvous": f"{folder}/gloo"}
        module = "-m", "xpnn.bench.distributed.ranks", json.dumps(settings)
        subprocess.run(
            [*local_launcher(arguments.ranks), *module],
            env=environment | LOCAL_ONLY | _LOOPBACK | _ONE_THREAD,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr.fileno(),
            check=True,
        )
        return json.loads(results.read_text())


def costs(result: dict[str, Any], ranks: int) -> dict[str, float]:
    """Of the model step = fixed + row * batch / ranks + reduce, in seconds; and where it pays."""
    seconds, batch = result["seconds"], result["batch_size"]
    row = (seconds["one"] - seconds["share"]) / (batch - batch // ranks)
    return {
        "fixed": seconds["one"] - row * batch,
        "row": row,
        "reduce": seconds["reduce"],
        "predicted": seconds["share"] + seconds["reduce"],
        "pays_from": seconds["reduce"] / (row * (1 - 1 / ranks)) if row > 0 else float("inf"),
    }


def _table(heading: str, rows: list[list[str]]) -> str:
    lines = (f"{first:<9}" + "".join(f"{cell:>13}" for cell in rest) for first, *rest in rows)
    return "\n".join([heading, *lines])


def report(results: list[dict[str, Any]], ranks: int) -> str:
    def micro(seconds: float) -> str:
        return f"{seconds * 1e6:,.{3 if seconds < 1e-5 else 1}f}"

    steps = [["", "batch", "1 rank", f"{ranks} ranks", "speed-up", "DDP on gloo", "DDP / xpnn"]]
    model = [["", "gradient kB", "fixed", "a row", "all-reduce", "predicted", "pays from"]]
    losses = [["", "1 rank", f"{ranks} ranks", "DDP on gloo"]]
    for result in results:
        name, seconds, cost = result["workload"], result["seconds"], result["costs"]
        one, ours, theirs = seconds["one"], seconds["ranks"], seconds.get("torch")
        peer = [micro(theirs), f"{theirs / ours:.2f}x"] if theirs else ["no PyTorch"]
        batch, gain = str(result["batch_size"]), f"{one / ours:.2f}x"
        steps.append([name, batch, micro(one), micro(ours), gain, *peer])
        times = (micro(cost[part]) for part in ("fixed", "row", "reduce", "predicted"))
        size = f"{result['gradient_bytes'] / 1000:,.0f}"
        model.append([name, size, *times, f"{cost['pays_from']:,.0f} rows"])
        losses.append([name, *(f"{loss:.4f}" for loss in result["losses"].values())])
    tables = {
        "Microseconds a step, at the same global batch, with one thread a rank": steps,
        "The model: step = fixed + row * batch / ranks + all-reduce, in microseconds": model,
        "Training loss after the same steps": losses,
    }
    return "\n\n".join(_table(heading, rows) for heading, rows in tables.items())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    results = [each | {"costs": costs(each, arguments.ranks)} for each in _measure(arguments)]
    print(json.dumps(results, indent=2) if arguments.json else report(results, arguments.ranks))
    return 0


if __name__ == "__main__":
    sys.exit(main())
