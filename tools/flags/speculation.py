"""The flags for speculative decoding."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from pyllama.common.generation import Speculation, ngram_lookup
from pyllama.common.hub.locate import HubOptions, hub_model, hub_mtp_layer, local_model
from pyllama.core.model import Model
from pyllama.errors import ArgumentError
from pyllama.runtime.context import draft_params, open_draft_context
from pyllama.runtime.model import open_model, open_mtp_layer
from pyllama.runtime.offload import budget_of
from pyllama.runtime.params import llama_context_params, llama_model_params

from .devices import add_draft_device_flags, placement_fields
from .parser import integer_from
from .source import hub_options

log = logging.getLogger("pyllama.tools")

_TYPES = ("none", "draft-simple", "draft-mtp", "ngram-simple")
_OTHER_NAMES = {"mtp": "draft-mtp"}
_WITHOUT_EFFECT = (
    "--draft-min --draft-n-min --spec-draft-n-min",
    "--draft-p-min --spec-draft-p-min",
    "-td --threads-draft --spec-draft-threads",
)


def _types(text: str) -> frozenset[str]:
    names = frozenset(_OTHER_NAMES.get(name, name) for name in map(str.strip, text.split(",")))
    if unknown := sorted(names.difference(_TYPES)):
        raise argparse.ArgumentTypeError(
            f"the type {unknown[0]!r} is not supported; those that are: {', '.join(_TYPES)}"
        )
    return names


def add_speculation_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "-md",
        "--spec-draft-model",
        "--model-draft",
        dest="draft_path",
        metavar="PATH",
        help="a small model to draft with",
    )
    repository = ("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft")
    add(*repository, dest="draft_repository", metavar="USER/MODEL[:QUANT]", help="the same, from a repository")
    add(
        "--spec-type",
        type=_types,
        metavar="TYPE,...",
        help="of none, draft-simple (which -md implies), ngram-simple, and mtp or draft-mtp",
    )
    add(
        "--draft",
        "--draft-n",
        "--draft-max",
        "--spec-draft-n-max",
        dest="max_drafted",
        type=integer_from(0),
        default=Speculation.n_max,
        metavar="N",
        help=f"most tokens drafted at once (default: {Speculation.n_max})",
    )
    add_draft_device_flags(group)
    for flags in _WITHOUT_EFFECT:
        add(*flags.split(), action="append", dest="draft_hints", metavar="N", help="accepted, with no effect")


def _find_draft(args: argparse.Namespace, model: Model, has_mtp_layer: bool) -> Path | None:
    if args.draft_path:
        return local_model(args.draft_path)
    if args.draft_repository:
        hub = HubOptions(None, args.hf_token, args.offline)
        layer = hub_mtp_layer(args.draft_repository, hub) if has_mtp_layer else None
        return layer or hub_model(args.draft_repository, hub)
    if has_mtp_layer and args.hf_repo and not any(map(model.architecture.skips, model.unread)):
        return hub_mtp_layer(args.hf_repo, hub_options(args))
    return None


def draft_file(args: argparse.Namespace, model: Model) -> Path | None:
    """The draft model, or the file of an MTP layer. It is looked for once."""
    if not hasattr(args, "draft_file"):
        types = _checked_types(args)
        args.draft_file = None if types == {"none"} else _find_draft(args, model, "draft-mtp" in types)
    path: Path | None = args.draft_file
    return path


def has_draft_model(args: argparse.Namespace) -> bool:
    return bool(args.draft_path or args.draft_repository)


def _checked_types(args: argparse.Namespace) -> frozenset[str]:
    types, has_model = args.spec_type or frozenset(), has_draft_model(args)
    if args.draft_path and args.draft_repository:
        raise ArgumentError("give either -md or -hfd, not both")
    if "draft-simple" in types and not has_model:
        raise ArgumentError("--spec-type draft-simple needs a draft model: -md FILE, or -hfd USER/MODEL")
    if types >= {"draft-simple", "draft-mtp"}:
        raise ArgumentError("--spec-type takes draft-simple or draft-mtp, not both")
    return types


def speculation(args: argparse.Namespace, model: Model, params: llama_context_params) -> Speculation:
    """Loads any draft model or MTP layer. `params` are those of the context that it will serve."""
    types = _checked_types(args)
    if args.draft_hints:
        log.info("of the flags that tune drafts, only --spec-draft-n-max has an effect: their length adapts")
    if types == {"none"}:
        if has_draft_model(args):
            log.warning("the draft model is not used, because --spec-type is none")
        return Speculation(n_max=0)
    path, lookup = draft_file(args, model), ngram_lookup if "ngram-simple" in types else None
    options = llama_model_params(use_mmap=args.mmap, check_tensors=args.check_tensors, use_extra_bufts=args.repack)
    if "draft-mtp" in types:
        return Speculation(args.max_drafted, lookup, mtp_layer=open_mtp_layer(model, options, path))
    if not path:
        return Speculation(args.max_drafted, lookup)
    options = replace(options, **placement_fields(args, draft=True))
    draft = open_model(path, options, budget_of(draft_params(params)), model)
    return Speculation(args.max_drafted, lookup, open_draft_context(draft, model, params, args.ctx_size))
