"""Repeating a list of kernel calls, once for each time of a sequence."""

from collections.abc import Callable

from xpnn_kernels.cpu.machine import record_reader
from xpnn_kernels.cpu.records import LOOP
from xpnn_kernels.cpu.replay import run_calls

loop_at = record_reader(LOOP)


def loop() -> Callable[[int, int], None]:
    """Takes a `LOOP`. Its kernels get the time as their step, so their operands move on with it."""

    def run(record: int, step: int) -> None:
        args = loop_at(record)
        for turn in range(args.count):
            calls = args.later_calls if turn else args.first_calls
            run_calls(calls, args.count - 1 - turn if args.is_reversed else turn)

    return run
