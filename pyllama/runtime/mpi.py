"""The MPI job among whose ranks a model can be split."""

import atexit
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.files import StrPath
from pyllama.runtime.params import check_params, checked_path, require_type

if TYPE_CHECKING:
    from pyllama.backends.mpi.job import MpiJob

_jobs: list["MpiJob"] = []  # at most one


@dataclass(slots=True)
class llama_mpi_params:
    """Each rank gives its own. Once all have joined, only rank 0's `timeout` counts."""

    device: str | None = None  # a name, or "none" for the CPU; by default a GPU, if there is one
    n_threads: int = 0  # by default, those that the context has on rank 0 if they were set, or one for each core
    n_threads_batch: int = 0  # for prompts; by default, as n_threads
    path_model: StrPath | Callable[[], StrPath] | None = None  # this rank's copy; by default it is at rank 0's path
    timeout: float = 30.0  # seconds that a rank may be silent


def _start_library() -> None:
    try:
        import mpi4py
    except ImportError:
        raise UnsupportedError("mpi4py is not installed; pyllama's [mpi] extra has it") from None
    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.thread_level = "serialized"  # some libraries give up their fastest networks for any more
    try:
        import mpi4py.MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UnsupportedError(f"no MPI library can be used ({cause}): install one, such as Open MPI") from None


def join_job(params: llama_mpi_params) -> int:
    """Join the MPI job, and give this rank's number. Ranks other than 0 first serve until the job ends."""
    check_params(params, llama_mpi_params, {}, ())
    if params.device is not None:
        require_type(params.device, str, "device's name")
    if not 1 <= params.timeout < math.inf:
        raise ArgumentError(f"the timeout must be at least 1 second, but is {params.timeout}")
    if _jobs:
        raise ArgumentError("llama_mpi_init has been called already")
    given = params.path_model
    find = given if given is None or callable(given) else partial(str, checked_path(given))
    threads = max(int(params.n_threads), 0)
    threads_batch = max(int(params.n_threads_batch), 0) or threads
    from pyllama.backends.mpi.rank_device import RankOptions
    from pyllama.backends.mpi.watchdog import joining

    with joining(float(params.timeout)):
        _start_library()
        from pyllama.backends.mpi.job import MpiJob

        job = MpiJob(RankOptions(params.device, threads, threads_batch, find), float(params.timeout))
    if job.rank:
        job.serve()
        job.close()
    else:
        _jobs.append(job)
        atexit.register(leave_job)
    return job.rank


def leave_job() -> None:
    if _jobs:
        _jobs.pop().close()


def current_job() -> "MpiJob":
    if not _jobs:
        raise ArgumentError("the device MPI needs a job: call llama_mpi_init on every rank, or give a command --mpi")
    return _jobs[0]
