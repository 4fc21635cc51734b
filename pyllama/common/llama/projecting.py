"""Finds and loads a Llama's vision projector."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pyllama.common.hub.locate import hub_projector, local_projector
from pyllama.common.llama.handlers import MTMDChatHandler
from pyllama.common.llama.loading import LlamaOptions, hub_options
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, LlamaError
from pyllama.files import StrPath
from pyllama.runtime.params import checked_path

if TYPE_CHECKING:
    from pyllama.core.vision.model import VisionModel

log = logging.getLogger(__name__)


class Found(str):
    """The path of a projector that nobody asked for. If it cannot be used, the model still reads text."""


def _do_without(error: LlamaError) -> None:
    log.warning("the model will not see images: %s", error)


def _named(options: LlamaOptions) -> StrPath | None:
    handler = options.chat_handler
    own = handler.clip_model_path if isinstance(handler, MTMDChatHandler) else None
    given = [path for path in (options.mmproj_path, options.clip_model_path, own) if path is not None]
    if len(set(map(checked_path, given))) > 1:
        raise ArgumentError("mmproj_path, clip_model_path and chat_handler name more than one projector")
    return next(iter(given), None)


def _is_sought(options: LlamaOptions) -> bool:
    return options.mmproj_auto and not options.vocab_only and _named(options) is None


def projector_on_hub(
    options: LlamaOptions, repo_id: str, by_name: bool, local_dir: StrPath | None, cache_dir: StrPath | None
) -> Found | None:
    """For the model that was just fetched, `by_name` or as -hf chooses it."""
    if not _is_sought(options):
        return None
    try:
        if not by_name:
            path = hub_projector(repo_id, hub_options(options))
        else:
            from pyllama.common.hub.choice import choose_projector
            from pyllama.common.hub.repository import Repository  # slow to import

            repository = Repository(repo_id, cache_dir=cache_dir, local_dir=local_dir)
            files, model = repository.files(), Path(options.model_path)
            own = max((file for file in files if model.match(file)), key=len, default="")
            name = choose_projector(repository.files_beside(own) if own else files, own)
            path = repository.download(name) if name else None
    except LlamaError as error:
        _do_without(error)
        return None
    return Found(path) if path else None


def projector_path(options: LlamaOptions) -> StrPath | None:
    if _is_sought(options):
        try:
            return Found(path) if (path := local_projector(options.model_path)) else None
        except LlamaError as error:
            _do_without(error)
    if (named := _named(options)) is None or options.vocab_only:
        return None
    if not Path(named).is_dir():
        return named
    if not (path := local_projector(named)):
        raise ArgumentError(f"the projector's folder {named} has no checkpoint of a model that sees")
    return path


def offloads(options: LlamaOptions) -> bool:
    return not isinstance(options.chat_handler, MTMDChatHandler) or options.chat_handler.use_gpu


def load_projector(options: LlamaOptions, path: StrPath, model: Model, threads: int) -> VisionModel | None:
    from pyllama.runtime.projector import open_projector, token_limits  # slow to import

    limits = token_limits(options.image_min_tokens, options.image_max_tokens)
    try:
        return open_projector(path, model, threads=max(threads, 0), offload=offloads(options), limits=limits)
    except LlamaError as error:
        if not isinstance(path, Found):
            raise
        _do_without(error)
        return None
