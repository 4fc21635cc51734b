"""Starts real jobs with the mpiexec on the PATH. All their ranks are on this machine."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.commands import ROOT
from tests.support.server import eventually

SETTINGS = {  # Open MPI's, in versions 4 and 5; other libraries need none
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "^tcp,openib,ofi",
    "OMPI_MCA_pml": "ob1",
}


def mpiexec(*groups):
    """Each group is a count of ranks, and their command."""
    launcher = shutil.which("mpiexec")
    assert launcher, "these tests need an MPI library, such as Debian's openmpi-bin"
    words = [word for count, command in groups for word in (":", "-n", count, *command)]
    return [launcher, *map(str, words[1:])]


def scenario(name, *arguments):
    return [sys.executable, "-m", "tests.mpi.scenarios", name, *arguments]


class Job:
    def __init__(self, process, folder):
        self.process, self.log_path, self._out_path = process, folder / "log", folder / "out"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def output(self):
        return self._out_path.read_text(errors="replace")

    def wait_for(self, text):
        eventually(lambda: text in self.output + self.log or self.process.poll() is not None, 300)
        assert text in self.output + self.log, self.log

    def pid(self, rank):
        """As a scenario prints it."""
        return int(re.search(rf"rank {rank} is process ([1-9]\d+)", self.output)[1])

    def status(self, seconds=600):
        return self.process.wait(seconds)


@contextmanager
def started(*groups):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "out").open("wb") as out, (folder / "log").open("wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(mpiexec(*groups), env=os.environ | SETTINGS, cwd=ROOT, **options)
        try:
            yield Job(process, folder)
        finally:
            process.send_signal(signal.SIGTERM)  # which the launcher passes on
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()


def output(*groups):
    with started(*groups) as job:
        assert job.status() == 0, job.log
        assert "pyllama: error" not in job.log
        return job.output


def refusal(*groups):
    with started(*groups) as job:
        assert job.status() != 0, job.output
        assert "Traceback" not in job.log, job.log
        return job.log
