"""Finds and loads a Llama's vision projector."""

from pathlib import Path
from typing import TYPE_CHECKING

from pyllama.common.hub.locate import (
    hub_files_projector,
    hub_projector,
    local_projector,
    named_projector,
    optional_projector,
)
from pyllama.common.llama.handlers import MTMDChatHandler
from pyllama.common.llama.loading import LlamaOptions, hub_options
from pyllama.core.model import Model
from pyllama.errors import ArgumentError
from pyllama.files import StrPath
from pyllama.runtime.params import checked_path

if TYPE_CHECKING:
    from pyllama.core.vision.model import VisionModel


class Found(str):
    """The path of a projector that nobody asked for. If it cannot be used, the model still reads text.

    A pickled Llama names this class, so it stays in this module.
    """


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
    if _is_sought(options):
        with optional_projector():
            if by_name:
                path = hub_files_projector(repo_id, Path(options.model_path), local_dir, cache_dir)
            else:
                path = hub_projector(repo_id, hub_options(options))
            return Found(path) if path else None
    return None


def projector_path(options: LlamaOptions) -> StrPath | None:
    if _is_sought(options):
        with optional_projector():
            return Found(path) if (path := local_projector(options.model_path)) else None
    if (named := _named(options)) is None or options.vocab_only:
        return None
    return named if isinstance(named, Found) else named_projector(named)


def offloads(options: LlamaOptions) -> bool:
    return not isinstance(options.chat_handler, MTMDChatHandler) or options.chat_handler.use_gpu


def load_projector(options: LlamaOptions, path: StrPath, model: Model, threads: int) -> "VisionModel | None":
    from pyllama.runtime.projector import open_projector, token_limits  # slow to import

    limits = token_limits(options.image_min_tokens, options.image_max_tokens)
    with optional_projector(is_required=not isinstance(path, Found)):
        return open_projector(path, model, threads=max(threads, 0), offload=offloads(options), limits=limits)
    return None
