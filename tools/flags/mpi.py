"""--mpi: rank 0 runs the tool, and each other rank holds some of its model's layers."""

import argparse
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pyllama.errors import ArgumentError

from .parser import Parser, integer_from
from .source import find_model, hub_options

log = logging.getLogger("pyllama.tools")


def add_mpi_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument("--mpi", action="store_true", help="split the layers among the ranks that mpiexec started")
    help = "end the job when a rank is silent for this long (default: 30)"
    group.add_argument("--mpi-timeout", type=integer_from(1), default=30, metavar="SECONDS", help=help)


def _only(given: Any) -> Any:
    """llama-bench takes lists. A rank goes by its own flag only where that has one value."""
    if isinstance(given, list):
        return given[0] if len(given) == 1 else None
    return given


def _device(args: argparse.Namespace) -> str | None:
    """A rank keeps its device for the whole job, so llama-bench cannot compare several."""
    layers = getattr(args, "gpu_layers", getattr(args, "n_gpu_layers", None))
    counts = set(layers) if isinstance(layers, list) else {layers}
    if counts == {0}:
        return "none"
    if 0 in counts or (isinstance(args.devices, list) and len(args.devices) > 1):
        raise ArgumentError("with --mpi a rank keeps its device, so each -dev, and -ngl 0, needs a job of its own")
    device: str | None = None if args.devices == ["auto"] else _only(args.devices)
    if device and "," in device.replace("/", ","):
        raise ArgumentError("with --mpi a rank has one device; start a rank for each")
    return device


def _leads(args: argparse.Namespace) -> bool:
    """On the other ranks, this returns when the job is over."""
    from pyllama.runtime.mpi import current_job, join_job, llama_mpi_params

    params = llama_mpi_params(device=_device(args), timeout=args.mpi_timeout)
    params.n_threads = _only(getattr(args, "threads", getattr(args, "n_threads", None))) or 0
    params.n_threads_batch = getattr(args, "threads_batch", None) or 0
    path, repository = _only(args.model), _only(args.hf_repo)
    if bool(args.model) != bool(args.hf_repo) and (path or repository):
        params.path_model = partial(find_model, path, repository, hub_options(args))
    if join_job(params):
        return False
    if not current_job().others:  # as each process is, if the launcher is another MPI library's
        log.warning("the job has one rank, so nothing is split; start several with the MPI library's own mpiexec")
    return True


def run_model_tool(parser: Parser, argv: Sequence[str] | None, work: Callable[[argparse.Namespace], None]) -> int:
    def run(args: argparse.Namespace) -> None:
        if not args.mpi or _leads(args):
            work(args)

    return parser.run(argv, run)
