"""--mpi: rank 0 runs the tool, and each other rank holds some of its model's layers."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from pyllama.errors import ArgumentError

from ..console import run_tool
from .parser import integer_from
from .source import find_model, hub_options


def add_mpi_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument("--mpi", action="store_true", help="split the layers among the ranks that mpiexec started")
    help = "end the job when a rank is silent for this long (default: 30)"
    group.add_argument("--mpi-timeout", type=integer_from(1), default=30, metavar="SECONDS", help=help)


def _only(given: Any) -> Any:
    """llama-bench takes lists. A rank goes by its own flag only where that has one value."""
    if isinstance(given, list):
        return given[0] if len(given) == 1 else None
    return given


def _leads(args: argparse.Namespace) -> bool:
    """On the other ranks, this returns when the job is over."""
    from pyllama.api.mpi import llama_mpi_init, llama_mpi_params

    params = llama_mpi_params(device=_only(args.devices), timeout=args.mpi_timeout)
    if _only(getattr(args, "gpu_layers", getattr(args, "n_gpu_layers", None))) == 0:
        params.device = "none"
    if params.device and "," in params.device.replace("/", ","):
        raise ArgumentError("with --mpi a rank has one device; start a rank for each")
    if getattr(args, "threads_batch", None) is None:
        params.n_threads = _only(getattr(args, "threads", getattr(args, "n_threads", None))) or 0
    path, repository = _only(args.model), _only(args.hf_repo)
    if bool(args.model) != bool(args.hf_repo) and (path or repository):
        params.path_model = partial(find_model, path, repository, hub_options(args))
    return llama_mpi_init(params) == 0


def run_model_tool(name: str, args: argparse.Namespace, work: Callable[[argparse.Namespace], None]) -> int:
    def run() -> None:
        if not args.mpi or _leads(args):
            work(args)

    return run_tool(name, args.verbose, run)
