"""Data-parallel training over MPI: take `Network` from here, and start the script with mpiexec.

Importing this joins the job, so that from then on a rank that fails ends all the others.
"""

from xpnn.distributed.job import is_worker, job, place
from xpnn.distributed.network import Network, load

__all__ = ["Network", "load", "rank", "size"]


def rank() -> int:
    """This process's number, from 0. A worker gets that of the rank which started it."""
    return place().rank


def size() -> int:
    """How many processes the job has."""
    return place().size


if not is_worker():
    job()
