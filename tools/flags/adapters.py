"""The flags for LoRA adapters and control vectors."""

import argparse
import math

import numpy as np

from pyllama.core.adapters import Lora
from pyllama.core.loading.adapter_files import read_control_vector
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError
from pyllama.runtime.adapters import open_lora, set_control_vector, set_loras

from .parser import file_list


def _files(text: str) -> list[tuple[str, float]]:
    return [(name, 1.0) for name in file_list(text)]


def _scaled_files(text: str) -> list[tuple[str, float]]:
    found = []
    for item in file_list(text):
        name, _colon, number = item.rpartition(":")
        try:
            scale = float(number)
        except ValueError:
            scale = math.nan
        if not name or not math.isfinite(scale):
            raise argparse.ArgumentTypeError(f"must be FILE:SCALE, not {item!r}")
        found.append((name, scale))
    return found


def add_adapter_flags(group: argparse._ArgumentGroup) -> None:
    for flag, dest, kind in (("lora", "loras", "LoRA adapters"), ("control-vector", "vectors", "control vectors")):
        for ending, read, form, help in (
            ("", _files, "FILE,...", f"apply {kind}"),
            ("-scaled", _scaled_files, "FILE:SCALE,...", "the same, each at a scale"),
        ):
            group.add_argument(
                f"--{flag}{ending}", dest=dest, action="extend", type=read, default=[], metavar=form, help=help
            )
    group.add_argument(
        "--control-vector-layer-range",
        type=int,
        nargs=2,
        metavar=("START", "END"),
        help="the first and last layer that the control vectors apply to (default: all)",
    )


def apply_adapters(args: argparse.Namespace, context: Context) -> list[Lora]:
    """The result is the adapters of --lora, in order."""
    adapters = [open_lora(context.model, path) for path, _ in args.loras]
    set_loras(context, adapters, [scale for _, scale in args.loras])
    _apply_control_vectors(args, context)
    return adapters


def _apply_control_vectors(args: argparse.Namespace, context: Context) -> None:
    if not args.vectors:
        if args.control_vector_layer_range:
            raise ArgumentError("--control-vector-layer-range needs a control vector")
        return
    hp = context.model.hparams
    start, end = args.control_vector_layer_range or (0, 0)
    start, end = max(start, 1), end if end > 0 else hp.n_layer
    if start > min(end, hp.n_layer - 1):
        raise ArgumentError(f"layers {start} to {end} take no control vector: this model's are 1 to {hp.n_layer - 1}")
    total = np.sum([scale * read_control_vector(path, hp) for path, scale in args.vectors], axis=0)
    set_control_vector(context, total, hp.n_embd, start, end)
