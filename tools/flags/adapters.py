"""The flags for LoRA adapters and control vectors."""

import argparse
import math

import numpy as np

from pyllama.api.adapters import (
    llama_adapter_lora,
    llama_set_adapter_cvec,
    llama_set_adapters_lora,
    lora_for_all_tokens,
)
from pyllama.api.context import core_context, llama_context
from pyllama.api.model import llama_model
from pyllama.core.loading.adapter_files import read_control_vector
from pyllama.errors import ArgumentError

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


def apply_adapters(args: argparse.Namespace, model: llama_model, ctx: llama_context) -> list[llama_adapter_lora]:
    """The result is the adapters of --lora, in order."""
    adapters = [lora_for_all_tokens(model, path) for path, _ in args.loras]
    llama_set_adapters_lora(ctx, adapters, [scale for _, scale in args.loras])
    _apply_control_vectors(args, ctx)
    return adapters


def _apply_control_vectors(args: argparse.Namespace, ctx: llama_context) -> None:
    if not args.vectors:
        if args.control_vector_layer_range:
            raise ArgumentError("--control-vector-layer-range needs a control vector")
        return
    hp = core_context(ctx).model.hparams
    start, end = args.control_vector_layer_range or (0, 0)
    start, end = max(start, 1), end if end > 0 else hp.n_layer
    if start > min(end, hp.n_layer - 1):
        raise ArgumentError(f"layers {start} to {end} take no control vector: this model's are 1 to {hp.n_layer - 1}")
    total = np.sum([scale * read_control_vector(path, hp) for path, scale in args.vectors], axis=0)
    llama_set_adapter_cvec(ctx, total, hp.n_embd, start, end)
