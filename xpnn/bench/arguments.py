"""The benchmark's command line."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xpnn.backend.devices import resolve_device
from xpnn.bench.contenders import GPU_PEERS, Contender, all_contenders, beside_bfloat16
from xpnn.bench.sweep import draw_workloads
from xpnn.bench.workloads import (
    ACTIVATIONS,
    DTYPES,
    GPU_WORKLOADS,
    LEARNING_RATES,
    LOSSES,
    PRECISIONS,
    WORKLOADS,
    Workload,
    with_fitting_epoch,
)
from xpnn.datasets import DATA_VARIABLE
from xpnn.errors import DeviceError

INTERFACES, TABLES = "--interfaces", "--tables"

_SHAPE_OPTIONS = ("batch_size", "activation", "loss", "optimizer")
_RUN_OPTIONS = ("steps_per_epoch", "epochs_per_round", "dtype", "precision", "shuffle")
_NAMED_WORKLOADS = WORKLOADS | GPU_WORKLOADS


@dataclass(frozen=True)
class Options:
    workloads: list[Workload]
    contenders: list[Contender]
    not_installed: list[str]
    rounds: int
    """Zero to compile only."""
    data_folder: Path | None
    json: bool
    device: str
    crossover: bool
    is_sweep: bool
    not_asked_for: list[str]


def parse_arguments(argv: Sequence[str] | None) -> Options:
    parser = _make_parser(list(dict.fromkeys(one.name for one in (*all_contenders(), *GPU_PEERS))))
    arguments = parser.parse_args(argv)
    device = _choose_device(parser, arguments)
    known = all_contenders(device)
    if arguments.data is not None and not arguments.data.is_dir():
        parser.error(f"the data folder {arguments.data} (--data or {DATA_VARIABLE}) does not exist")

    wanted = [one for one in known if not arguments.contenders or one.name in arguments.contenders]
    absent = [one for one in wanted if one.missing_packages()]
    if arguments.contenders and absent:
        parser.error(
            f"{absent[0].name} needs: pip install {' '.join(absent[0].missing_packages())}"
        )
    is_narrowed = arguments.workloads or arguments.widths or arguments.contenders or arguments.sweep
    present = [one for one in wanted if one not in absent]
    contenders = [one for one in present if one.name not in arguments.without]
    if not contenders:
        parser.error("--without leaves no contender")
    if arguments.precision == "bfloat16":
        contenders = beside_bfloat16(contenders)
    workloads = _choose_workloads(parser, arguments, device)
    if not any(one.can_train(workload) for one in contenders for workload in workloads):
        parser.error(f"{contenders[0].name} cannot express {workloads[0].name}")
    return Options(
        workloads=workloads,
        contenders=contenders,
        is_sweep=arguments.sweep is not None,
        not_asked_for=[
            one.name for one in known if one not in wanted or one.name in arguments.without
        ],
        not_installed=[one.name for one in absent],
        rounds=0 if arguments.warm_caches else arguments.rounds,
        data_folder=arguments.data,
        json=arguments.json,
        device=device,
        crossover=arguments.crossover or (device != "cpu" and not is_narrowed),
    )


def _choose_device(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> str:
    try:
        device = resolve_device(arguments.device)
    except (DeviceError, ValueError) as error:
        parser.error(str(error))
    if device == "cpu" and (arguments.crossover or arguments.precision == "tf32"):
        parser.error("--crossover and --precision tf32 need a GPU")
    if arguments.precision == "bfloat16" and arguments.dtype == "float64":
        parser.error("--precision bfloat16 needs float32 weights")
    for name in set(arguments.contenders or ()) - {one.name for one in all_contenders(device)}:
        parser.error(f"{name} needs a GPU" if device == "cpu" else f"{name} needs --device cpu")
    return device


def _make_parser(contender_names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m xpnn.bench",
        description="Time a training step in xpnn and in each other library that is installed.",
        epilog=f"To time whole calls such as fit and predict instead, see {INTERFACES} --help. "
        f"For the Tabular estimators against boosted trees, see {TABLES} --help.",
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--workloads",
        nargs="+",
        choices=_NAMED_WORKLOADS,
        metavar="NAME",
        help="of %(choices)s (all; narrow only on a GPU)",
    )
    choice.add_argument(
        "--widths", type=_widths, metavar="784-256-10", help="a shape of your own, input first"
    )
    choice.add_argument("--sweep", type=_count, metavar="N", help="so many random shapes")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=contender_names,
        metavar="NAME",
        help="of %(choices)s (all that are installed)",
    )
    add_shortcuts(parser, contender_names)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get(DATA_VARIABLE) or None,
        metavar="FOLDER",
        help="holds fashion-mnist/, california_housing.csv and tinyshakespeare.txt "
        f"(${DATA_VARIABLE}, else synthetic)",
    )
    parser.add_argument(
        "--device", default="auto", help="where the peers race; xpnn also runs on the CPU (auto)"
    )
    parser.add_argument(
        "--crossover",
        action="store_true",
        help="find the size at which the GPU starts to win (part of a full run on a GPU)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")

    run = parser.add_argument_group("every workload")
    run.add_argument("--rounds", type=_count, default=5, metavar="N", help="timed turns each (5)")
    run.add_argument("--epochs-per-round", type=_count, metavar="N")
    run.add_argument("--steps-per-epoch", type=_count, metavar="N")
    run.add_argument("--dtype", choices=DTYPES, help="(float32)")
    run.add_argument("--precision", choices=PRECISIONS, help="of products; tf32 on a GPU (full)")
    run.add_argument(
        "--no-shuffle",
        dest="shuffle",
        action="store_false",
        help="take rows in order, so that all contenders see the same batches",
    )

    shape = parser.add_argument_group("with --widths")
    shape.add_argument("--batch", dest="batch_size", type=_count, metavar="N", help="(128)")
    shape.add_argument("--activation", choices=ACTIVATIONS, help="(relu)")
    shape.add_argument("--loss", choices=LOSSES, help="(cross_entropy; mse for one output)")
    shape.add_argument("--optimizer", choices=LEARNING_RATES, help="(adam)")

    sweep = parser.add_argument_group("with --sweep")
    sweep.add_argument("--seed", type=int, metavar="S", help="of the shapes (0)")
    return parser


def add_shortcuts(parser: argparse.ArgumentParser, peers: Sequence[str]) -> None:
    """The two ways to a shorter run."""
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=peers,
        metavar="NAME",
        help="leave these out, such as torch-compile; the report says so",
    )
    parser.add_argument(
        "--warm-caches",
        action="store_true",
        help="time nothing, and only fill the compile caches for the same command's next run",
    )


def _choose_workloads(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, device: str
) -> list[Workload]:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    shape = {name: given[name] for name in _SHAPE_OPTIONS if name in given}
    run = {name: given[name] for name in _RUN_OPTIONS if name in given}
    if arguments.sweep is None and arguments.seed is not None:
        parser.error("--seed needs --sweep")
    if arguments.widths is None:
        if shape:
            parser.error("--batch, --activation, --loss and --optimizer need --widths")
        if arguments.sweep:
            drawn = draw_workloads(arguments.sweep, arguments.seed or 0)
            return [replace(workload, **run) for workload in drawn]
        names = arguments.workloads or (WORKLOADS if device == "cpu" else _NAMED_WORKLOADS)
        return [replace(_NAMED_WORKLOADS[name], **run) for name in names]

    if arguments.widths[-1] == 1 and shape.setdefault("loss", "mse") != "mse":
        parser.error("cross_entropy needs at least two outputs")
    custom = replace(Workload("custom", arguments.widths, batch_size=128), **shape)
    return [replace(with_fitting_epoch(custom), **run)]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _widths(text: str) -> tuple[int, ...]:
    parts = text.replace(",", "-").split("-")
    if len(parts) < 2:
        raise argparse.ArgumentTypeError(f"expected two widths or more, like 8-64-1, not {text!r}")
    return tuple(map(_count, parts))
