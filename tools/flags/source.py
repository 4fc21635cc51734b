"""The flags that name a model: a file, a folder or a repository."""

import argparse
import os
from pathlib import Path

from pyllama.common.hub.locate import HubOptions, hub_model, local_model
from pyllama.errors import ArgumentError

from .overrides import given_overrides


def add_hub_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument("-hft", "--hf-token", metavar="TOKEN", help="a Hugging Face access token (default: HF_TOKEN)")
    group.add_argument(
        "--offline",
        action="store_true",
        default=os.environ.get("LLAMA_OFFLINE", "").lower() in ("1", "true", "on"),
        help="use only what has been downloaded before",
    )


def add_source_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-m", "--model", metavar="PATH", help="a GGUF file, or a Hugging Face folder to convert")
    add("-hf", "-hfr", "--hf-repo", metavar="USER/MODEL[:QUANT]", help="a repository of GGUF files, or one to convert")
    add("-hff", "--hf-file", metavar="FILE", help="a file of that repository, in place of QUANT")
    add_hub_flags(group)


def hub_options(args: argparse.Namespace) -> HubOptions:
    """Each tool has only some of these flags. One that reads only the vocabulary sets `vocab_only`."""
    given = vars(args)
    is_renamed = "override_kv" in given and "general.architecture" in given_overrides(args)
    return HubOptions(
        given.get("hf_file"),
        args.hf_token,
        args.offline,
        must_run=not (is_renamed or given.get("vocab_only")),
        with_projector=given.get("mmproj_auto", False) is not False and not args.mmproj,
    )


def find_model(path: str | None, repository: str | None, hub: HubOptions) -> Path:
    if path and repository:
        raise ArgumentError("give either -m or -hf, not both")
    if repository:
        return hub_model(repository, hub)
    if not path:
        raise ArgumentError("give a model: -m FILE, or -hf USER/MODEL")
    if hub.file:
        raise ArgumentError("--hf-file needs -hf")
    return local_model(path)


def model_path(args: argparse.Namespace) -> Path:
    return find_model(args.model, args.hf_repo, hub_options(args))
