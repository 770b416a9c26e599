"""Kernels that work on only those rows of a table that a batch uses."""

from collections.abc import Callable

import numpy as np

from xpnn_kernels.cpu.machine import (
    read_integer,
    record_reader,
    scalar_reader,
    scalar_writer,
    write_integer,
)
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.moves import token_reader
from xpnn_kernels.cpu.records import DISTINCT, JOURNAL, SAVE_ROWS, STORE_ROWS
from xpnn_kernels.cpu.runs import multiple_adder, run_clearer, run_mover
from xpnn_kernels.cpu.vectors import FLOAT64

distinct_at, store_rows_at = record_reader(DISTINCT), record_reader(STORE_ROWS)
save_rows_at, journal_at = record_reader(SAVE_ROWS), record_reader(JOURNAL)
read_byte, write_byte = scalar_reader(np.dtype(np.uint8)), scalar_writer(np.dtype(np.uint8))

SCATTER = 2654435761  # 2**32 over the golden ratio, which spreads any run of numbers evenly
LOW_HALF = (1 << 32) - 1


def distinct(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `DISTINCT`. A slot of its hash table holds a token, above one more than its place."""
    token, clear_words, write = token_reader(dtype), run_clearer(FLOAT64), scalar_writer(dtype)

    def run(record: int, step: int) -> None:
        args = distinct_at(record)
        slots, last, shift = args.slots, (1 << args.slot_bits) - 1, 32 - args.slot_bits
        clear_words(last + 1, slots)
        for row in range(args.count):
            chosen = token(args, step, row)
            slot = (chosen * SCATTER & LOW_HALF) >> shift
            held = read_integer(slots + 8 * slot)
            while held and held >> 32 != chosen:
                slot = (slot + 1) & last
                held = read_integer(slots + 8 * slot)
            entry = held if held else chosen << 32 | row + 1
            write_integer(slots + 8 * slot, entry)
            write(element(args.places, step, row, 0), (entry & LOW_HALF) - 1)
            write(element(args.numbers, step, row, 0), -1 if held else chosen)

    return run


def store_rows(dtype: np.dtype) -> Callable[[int, int], None]:
    """table[numbers[i]] = rows[i], unless that number is negative. Takes a `STORE_ROWS`."""
    size, read = dtype.itemsize, scalar_reader(dtype)
    copy_run, add_multiple = run_mover(dtype, adds=False), multiple_adder(dtype)
    clear = run_clearer(dtype)

    def run(record: int, step: int) -> None:
        args = store_rows_at(record)
        cols, witness = args.cols, args.witness
        zero = witness + cols * size
        clear(cols + 1, witness)
        for row in range(args.count):
            number = int(read(element(args.numbers, step, row, 0)))
            if number >= 0:
                values = element(args.rows, step, row, 0)
                copy_run(cols, values, element(args.table, step, number, 0))
                add_multiple(cols, zero, values, witness)  # which gives NaN unless they are finite
        for col in range(cols):
            if args.journal and read(witness + col * size) != 0:
                journal_at(args.journal).has_fault = 1

    return run


def save_rows(dtype: np.dtype) -> Callable[[int, int], None]:
    """Append to a journal each numbered row that it lacks. Takes a `SAVE_ROWS`."""
    size, read, copy_run = dtype.itemsize, scalar_reader(dtype), run_mover(dtype, adds=False)

    def run(record: int, step: int) -> None:
        args = save_rows_at(record)
        journal, cols = journal_at(args.journal), args.cols
        if not read_integer(args.is_open) or journal.length == args.table_rows:
            return
        for row in range(args.count):
            number = int(read(element(args.numbers, step, row, 0)))
            if number >= 0 and not read_byte(args.is_saved + number):
                for index in range(args.arrays):
                    table = read_integer(args.tables + 8 * index) + number * cols * size
                    copy = read_integer(args.copies + 8 * index) + journal.length * cols * size
                    copy_run(cols, table, copy)
                write_integer(args.saved + 8 * journal.length, number)
                write_byte(args.is_saved + number, 1)
                journal.length += 1

    return run
