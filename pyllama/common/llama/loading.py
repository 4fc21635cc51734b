"""The arguments of Llama(), and the model, context and projector that they stand for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama.common.hub.locate import (
    HubOptions,
    hub_files_projector,
    hub_projector,
    local_projector,
    named_projector,
    optional_projector,
)
from pyllama.common.llama.handlers import MTMDChatHandler
from pyllama.core.devices.placement import ALL_LAYERS
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.files import StrPath
from pyllama.runtime import constants as c
from pyllama.runtime.params import checked_path, kv_overrides, llama_context_params, llama_model_params

if TYPE_CHECKING:
    from pyllama.core.vision.model import VisionModel

log = logging.getLogger(__name__)


@dataclass
class LlamaOptions:
    model_path: StrPath
    _: KW_ONLY
    n_gpu_layers: int = 0
    devices: Sequence[Any] | None = None
    split_mode: int = c.LLAMA_SPLIT_MODE_LAYER
    main_gpu: int = 0
    tensor_split: Sequence[float] | None = None
    vocab_only: bool = False
    use_mmap: bool = True
    use_mlock: bool = False
    kv_overrides: Mapping[str, bool | int | float | str] | None = None
    seed: int | None = c.LLAMA_DEFAULT_SEED
    n_ctx: int = 512
    n_batch: int = 512
    n_ubatch: int = 512
    n_seq_max: int = 16
    n_threads: int | None = None
    n_threads_batch: int | None = None
    rope_scaling_type: int | None = c.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED
    pooling_type: int = c.LLAMA_POOLING_TYPE_UNSPECIFIED
    attention_type: int = c.LLAMA_ATTENTION_TYPE_UNSPECIFIED
    rope_freq_base: float = 0.0
    rope_freq_scale: float = 0.0
    yarn_ext_factor: float = -1.0
    yarn_attn_factor: float = -1.0
    yarn_beta_fast: float = -1.0
    yarn_beta_slow: float = -1.0
    yarn_orig_ctx: int = 0
    logits_all: bool = False
    embedding: bool = False
    offload_kqv: bool = True
    flash_attn: bool = False
    op_offload: bool | None = None
    swa_full: bool | None = None
    no_perf: bool = False
    last_n_tokens_size: int = 64
    lora_base: str | None = None
    lora_scale: float = 1.0
    lora_path: StrPath | None = None
    numa: bool | int = False
    chat_format: str | None = None
    chat_handler: Callable[..., Any] | None = None
    mmproj_path: StrPath | None = None
    clip_model_path: StrPath | None = None  # the same
    mmproj_auto: bool = True
    image_min_tokens: int = -1
    image_max_tokens: int = -1
    draft_model: object = None
    tokenizer: object = None
    type_k: int | None = None
    type_v: int | None = None
    spm_infill: bool = False
    reasoning_budget: int = -1
    verbose: bool = True

    def __post_init__(self) -> None:
        for name in ("tokenizer", "lora_base"):
            if getattr(self, name):
                raise UnsupportedError(f"the argument {name} is not supported")
        for name in ("numa", "flash_attn"):
            if getattr(self, name):
                log.info("%s has no effect here", name)

    def _shared_with(self, kind: type) -> dict[str, Any]:
        """The arguments that have a field of the same name in a struct, and are not None."""
        given = {field.name: getattr(self, field.name, None) for field in fields(kind)}
        return {name: value for name, value in given.items() if value is not None}

    def model_params(self) -> llama_model_params:
        params = llama_model_params(**self._shared_with(llama_model_params))
        params.kv_overrides = kv_overrides(self.kv_overrides or {})
        params.n_gpu_layers = ALL_LAYERS if self.n_gpu_layers == -1 else self.n_gpu_layers
        return params

    def context_params(self) -> llama_context_params:
        return llama_context_params(**self._shared_with(llama_context_params))


def hub_options(options: LlamaOptions) -> HubOptions:
    must_run = not options.vocab_only and "general.architecture" not in (options.kv_overrides or {})
    return HubOptions(must_run=must_run, with_projector=options.mmproj_auto)


class Found(str):
    """The path of a projector that nobody asked for. If it cannot be used, the model still reads text."""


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
