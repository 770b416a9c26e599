"""Starting MPI ranks on this machine alone."""

import os
import shutil
import sys
import sysconfig

# The ranks talk through shared memory, and listen on no network.
LOCAL_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


def local_launcher(ranks: int) -> list[str]:
    """MPICH's forking launcher, which unlike its default one opens no port, and this Python."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec.gforker", path=folders)
    if launcher is None:
        raise FileNotFoundError("mpiexec.gforker is not installed; pip install mpich")
    return [launcher, "-n", str(ranks), sys.executable]
