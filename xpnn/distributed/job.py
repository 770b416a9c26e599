"""The MPI job: who is in it, how they agree, and how it ends."""

import atexit
import ctypes
import multiprocessing
import os
import sys
import time
import traceback
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from xpnn.backend.arrays import Array, lies_on_gpu, to_host
from xpnn.backend.threads import thread_limit

_POLL_SECONDS = 0.001
_SECONDS_FOR_OUTPUT = 0.2
_PLACE_VARIABLE = "_XPNN_PLACE"  # how a rank tells its workers


class Place(NamedTuple):
    rank: int
    size: int
    rank_on_machine: int


def is_worker() -> bool:
    """A worker, such as a DataLoader's, imports its parent's script but is no rank.

    So does the server that forks workers, though its name is that of a main process.
    """
    is_server = any("from multiprocessing.forkserver import" in part for part in sys.orig_argv)
    return is_server or multiprocessing.current_process().name != "MainProcess"


def _inherited_place() -> Place | None:
    """That of the rank whose worker this is. A second start of MPI there would end the job."""
    process, *numbers = os.environ.get(_PLACE_VARIABLE, "").split(",")
    if numbers and process != str(os.getpid()) and is_worker():
        return Place(*map(int, numbers))
    return None


def place() -> Place:
    return _inherited_place() or job().place


def require_rank() -> None:
    if _inherited_place():
        raise RuntimeError(
            "a worker process is no rank, and cannot take part in a distributed fit; call fit "
            "under `if __name__ == '__main__':`, or use xpnn.Network in the worker"
        )


@cache
def job() -> "Job":
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "xpnn.distributed needs mpi4py: pip install 'xpnn[mpi]'", name="mpi4py"
        ) from error
    return Job(MPI)


class Job:
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._pid = mpi, os.getpid()
        self._world = mpi.COMM_WORLD.Dup()  # apart from the script's own messages
        self._world.Set_errhandler(mpi.ERRORS_ARE_FATAL)  # compiled code reads no status
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        machine = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.place = Place(self.rank, self.size, machine.rank)
        os.environ[_PLACE_VARIABLE] = ",".join(map(str, (self._pid, *self.place)))
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        self._rivals = sum(bool(own & cores) for cores in machine.allgather(own))
        self._nccl: dict[int, Any] = {}
        if self.size > 1:
            self._report, sys.excepthook = sys.excepthook, self._on_uncaught
            atexit.register(self._leave)

    def threads(self) -> int:
        """This rank's part of the cores that it has in common with others."""
        import joblib

        return max(1, min(thread_limit(), joblib.cpu_count() // self._rivals))

    def gather(self, own: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return self._world.allgather(own)

    def roll_call(self, own: Any) -> list[Any]:
        """As `gather`, where some may be long in coming. A rank that has exited answers None."""
        arrival = self._world.Ibarrier()
        while not arrival.Test():  # MPI's own wait would keep a core busy
            time.sleep(_POLL_SECONDS)
        return self.gather(own)

    def copy_from_first(self, array: Array) -> None:
        values = to_host(array)
        self._world.Bcast(values)
        if lies_on_gpu(array):
            array.set(values)

    def add_up(self, flat: Array) -> None:
        """Replace it by its sum over the ranks. On a GPU this is queued on the current stream."""
        if not lies_on_gpu(flat):
            self._world.Allreduce(self._mpi.IN_PLACE, flat)
            return
        from cupy.cuda import get_current_stream, nccl

        if (card := flat.device.id) not in self._nccl:
            name = self._world.bcast(nccl.get_unique_id() if self.rank == 0 else None)
            self._nccl[card] = nccl.NcclCommunicator(self.size, name, self.rank)
        kind = nccl.NCCL_FLOAT32 if flat.dtype == np.float32 else nccl.NCCL_FLOAT64
        address, stream = flat.data.ptr, get_current_stream().ptr
        self._nccl[card].allReduce(address, address, flat.size, kind, nccl.NCCL_SUM, stream)

    def add_up_in_c(self, flat: np.ndarray) -> list[int]:
        """`add_up` as the address of a C function, and then its arguments."""
        mpi = self._mpi
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise RuntimeError(
                "any of a step's threads may call MPI, so mpi4py.rc.thread_level must be "
                "'serialized' or 'multiple'"
            )
        # Looked up through mpi4py's own module, so it is that of the MPI which mpi4py loaded.
        function = ctypes.cast(ctypes.CDLL(mpi.__file__).MPI_Allreduce, ctypes.c_void_p).value
        kind = mpi.FLOAT if flat.dtype == np.float32 else mpi.DOUBLE
        handles = kind.handle, mpi.SUM.handle, self._world.handle
        values = function or 0, int(mpi.IN_PLACE), flat.ctypes.data, flat.size, *handles
        return [ctypes.c_int64(value).value for value in values]

    def abort(self, error: BaseException) -> NoReturn:
        """End every rank. The others may be waiting for this one, where nothing else can reach."""
        try:
            lines = "".join(traceback.format_exception(error))
            sys.stderr.write(f"{lines}xpnn: rank {self.rank} failed, so the job is ended\n")
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(_SECONDS_FOR_OUTPUT)  # mpiexec drops what it has not yet passed on
        finally:
            self._mpi.COMM_WORLD.Abort(1)
        raise error

    @property
    def _is_member(self) -> bool:
        """Not so of a forked child."""
        return os.getpid() == self._pid and not self._mpi.Is_finalized()

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if self._is_member:
            self.abort(error)
        self._report(kind, error, trace)

    def _leave(self) -> None:
        """Answer until all have left, so that none waits in `fit` for this one."""
        while self._is_member and any(answer is not None for answer in self.roll_call(None)):
            pass
