"""The flags that name a model's projector, and its loading. A run without one imports nothing for it."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pyllama.common.hub.locate import hub_projector, local_projector, named_projector, optional_projector
from pyllama.core.model import Model
from pyllama.errors import ArgumentError

from .parser import integer_from, switch
from .source import hub_options

if TYPE_CHECKING:
    from pyllama.core.vision.model import VisionModel

log = logging.getLogger("pyllama.tools")


def add_vision_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-mm", "--mmproj", metavar="PATH", help="the projector, for images: a GGUF file, or a folder to convert")
    switch(
        group, "--mmproj-auto", "--no-mmproj --no-mmproj-auto", None, "use the projector of -hf or a folder (default)"
    )
    switch(group, "--mmproj-offload", "--no-mmproj-offload", True, "encode images on the model's GPU (default)")
    for end, word in (("min", "least"), ("max", "most")):
        help = f"an image takes at {word} N tokens, if the projector can scale it (default: the projector's)"
        add(f"--image-{end}-tokens", type=integer_from(-1), default=-1, metavar="N", help=help)


def _is_required(args: argparse.Namespace) -> bool:
    return bool(args.mmproj or getattr(args, "image", None))


def _find(args: argparse.Namespace) -> Path | None:
    if args.mmproj:
        return named_projector(args.mmproj)
    if args.mmproj_auto is False:
        return None
    if args.hf_repo:
        options = hub_options(args)
        return hub_projector(args.hf_repo, options, insist=bool(args.mmproj_auto) or _is_required(args))
    return local_projector(args.model) if args.model else None


def projector_path(args: argparse.Namespace) -> Path | None:
    """Call it once the model has been found. It is looked for once."""
    if not hasattr(args, "projector_path"):
        if 0 < args.image_max_tokens < args.image_min_tokens:
            raise ArgumentError("--image-min-tokens is above --image-max-tokens")
        args.projector_path = None
        with optional_projector(_is_required(args)):
            args.projector_path = _find(args)
    path: Path | None = args.projector_path
    return path


def projector_bytes(args: argparse.Namespace) -> int:
    """The bytes to keep free on the model's first device: the weights, and half as much again for a tile's program."""
    path = projector_path(args)
    return path.stat().st_size * 3 // 2 if path and args.mmproj_offload and path.is_file() else 0


def load_projector(args: argparse.Namespace, model: Model) -> "VisionModel | None":
    """One that was only found, and that no --image needs, may fail with a warning."""
    if not (path := projector_path(args)):
        return None
    from pyllama.runtime.projector import open_projector, token_limits

    limits = token_limits(args.image_min_tokens, args.image_max_tokens)
    threads = max(args.threads if args.threads_batch is None else args.threads_batch, 0)
    with optional_projector(_is_required(args)):
        return open_projector(path, model, threads=threads, offload=args.mmproj_offload, limits=limits)
    return None
