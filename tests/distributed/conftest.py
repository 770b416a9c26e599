import contextlib
import os
import signal
import subprocess
import textwrap
from importlib.util import find_spec

import pytest

from tests.conftest import unavailable
from tests.support import ROOT
from xpnn.bench.distributed.launch import LOCAL_ONLY, local_launcher


@pytest.fixture(scope="session")
def mpiexec():
    """Runs code, or the script at a path, on so many ranks. A job that hangs fails the test."""
    try:
        local_launcher(1)
    except FileNotFoundError as error:
        unavailable(str(error))
    if find_spec("mpi4py") is None:
        unavailable("mpi4py is not installed")

    def run(ranks, code, *arguments, succeeds=True):
        program = ["-c", textwrap.dedent(code)] if isinstance(code, str) else [code]
        command = [*local_launcher(ranks), *program, *map(str, arguments)]
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | LOCAL_ONLY,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as job:
            try:
                output, _ = job.communicate(timeout=600)
            finally:
                job.terminate()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
        # This launcher's status is 0 where its ranks were killed.
        assert (job.returncode == 0 and "signaled with" not in output) == succeeds, output
        return output

    return run
