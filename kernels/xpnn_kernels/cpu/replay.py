"""The compiled loop that replays a program's steps, on one thread or several.

A step is a run of phases, and a phase is split into parts that can run at once. Each thread does
its own part and then waits for the others; a part that nobody has begun, it does itself. So a
helper that is late, or has lost its core to another program, holds nothing up.
"""

from collections.abc import Callable
from typing import Any

from xpnn_kernels.cpu import machine
from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import acquire, read_integer, record_reader, release, swap_if
from xpnn_kernels.cpu.records import CALL, JOB, MAILBOX, PROGRESS, field_offset

job_at, call_at, mailbox_at = record_reader(JOB), record_reader(CALL), record_reader(MAILBOX)

CALL_BYTES, MAILBOX_BYTES, PROGRESS_BYTES = CALL.itemsize, MAILBOX.itemsize, PROGRESS.itemsize
CLAIMED, FINISHED = field_offset(PROGRESS, "claimed"), field_offset(PROGRESS, "finished")
STATE, HAS_THREAD = field_offset(MAILBOX, "state"), field_offset(MAILBOX, "has_thread")
IDLE, POSTED, BUSY = 0, 1, 2

# Counted in tries. A spin takes some tens of nanoseconds, and a yield some hundreds.
SPINS_BEFORE_TAKING_OVER = 128
SPINS = 1024
YIELDS = 4096


@helper
def wait(tries: int) -> None:
    if tries < SPINS:
        machine.pause()
    elif tries < SPINS + YIELDS:
        machine.yield_core()
    else:
        machine.nap()


@helper
def run_calls(address: int, step: int) -> None:
    while call_at(address).kernel:
        machine.run_kernel(call_at(address).kernel, call_at(address).record, step)
        address += CALL_BYTES


@helper
def run_part(job: Any, step: int, phase: int, part: int) -> None:
    run_calls(read_integer(job.schedule + 8 * (phase * job.parts + part)), step)


@helper
def try_part(job: Any, step: int, phase: int, part: int, ticket: int) -> None:
    progress = job.progress + part * PROGRESS_BYTES
    if swap_if(progress + CLAIMED, ticket - 1, ticket):
        run_part(job, step, phase, part)
        release(progress + FINISHED, ticket)


@helper
def work_together(job: Any, own: int) -> None:
    ticket = 0  # counts phases from the start of the job
    for step in range(job.first_step, job.last_step + 1):
        for phase in range(job.phases):
            ticket += 1
            try_part(job, step, phase, own, ticket)
            tries = 0
            for part in range(job.parts):
                asked = False
                while acquire(job.progress + part * PROGRESS_BYTES + FINISHED) < ticket:
                    if tries >= SPINS_BEFORE_TAKING_OVER and not asked:
                        try_part(job, step, phase, part, ticket)
                        asked = True
                    wait(tries)
                    tries += 1


@helper
def flush_subnormals() -> int:
    """Optimizer state decays into subnormal numbers, which are slow. Returns the mode it found."""
    mode = machine.float_mode()
    machine.set_float_mode(mode | machine.FLUSH_SUBNORMALS)
    return mode


def lead() -> Callable[[int, int], None]:
    """Run a `JOB`, alone if another has the helpers. `span` is its first step << 32 | its last."""

    def run(record: int, span: int) -> None:
        job = job_at(record)
        job.first_step, job.last_step = span >> 32, span & 0xFFFFFFFF
        mode = flush_subnormals()
        if job.mailboxes and swap_if(job.mailboxes + STATE, IDLE, BUSY):
            for part in range(job.parts):
                release(job.progress + part * PROGRESS_BYTES + CLAIMED, 0)
                release(job.progress + part * PROGRESS_BYTES + FINISHED, 0)
            for part in range(1, job.parts):
                mailbox = job.mailboxes + part * MAILBOX_BYTES
                mailbox_at(mailbox).job = record
                release(mailbox + STATE, POSTED)
            work_together(job, 0)
            # The job's memory may be freed after this, so no helper may still be in it.
            for part in range(1, job.parts):
                state, tries = job.mailboxes + part * MAILBOX_BYTES + STATE, 0
                swap_if(state, POSTED, IDLE)
                while acquire(state) != IDLE:
                    wait(tries)
                    tries += 1
            release(job.mailboxes + STATE, IDLE)
        else:
            for step in range(job.first_step, job.last_step + 1):
                for phase in range(job.phases):
                    for part in range(job.parts):
                        run_part(job, step, phase, part)
        machine.set_float_mode(mode)

    return run


def serve() -> Callable[[int, int], None]:
    """Do one part of each job posted to a `MAILBOX`, and return when none has come for a while."""

    def run(mailbox: int, part: int) -> None:
        if not swap_if(mailbox + HAS_THREAD, 0, 1):
            return
        mode = flush_subnormals()
        tries = 0
        while tries < SPINS + YIELDS:
            if acquire(mailbox + STATE) == POSTED and swap_if(mailbox + STATE, POSTED, BUSY):
                work_together(job_at(mailbox_at(mailbox).job), part)
                release(mailbox + STATE, IDLE)
                tries = 0
            wait(tries)
            tries += 1
        machine.set_float_mode(mode)
        release(mailbox + HAS_THREAD, 0)

    return run
