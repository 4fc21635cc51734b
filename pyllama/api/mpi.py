"""Splitting a model among the ranks of an MPI job."""

from pyllama.runtime.mpi import join_job, leave_job
from pyllama.runtime.mpi import llama_mpi_params as llama_mpi_params


def llama_mpi_default_params() -> llama_mpi_params:
    return llama_mpi_params()


def llama_mpi_init(params: llama_mpi_params) -> int:
    """Every rank calls this, and gets its number. Rank 0 returns at once, and can load models with `devices="MPI"`.

    The others work for it, and return only when it has called llama_mpi_free, or is exiting.
    """
    return join_job(params)


def llama_mpi_free() -> None:
    """Lets the other ranks go. Models that were split among them can then only be freed."""
    leave_job()
