"""Data-parallel training over MPI: take `Network` from here, and start the script with mpiexec.

Importing this joins the job, so that from then on a rank that fails ends all the others.
"""

import multiprocessing

from xpnn.distributed.job import job
from xpnn.distributed.network import Network, load

__all__ = ["Network", "load", "rank", "size"]


def rank() -> int:
    """This process's number, from 0."""
    return job().rank


def size() -> int:
    """How many processes the job has."""
    return job().size


# A spawned worker, such as a DataLoader's, imports its parent's script but is no rank.
if multiprocessing.current_process().name == "MainProcess":
    job()
