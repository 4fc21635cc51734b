"""The arguments of Llama(), and the model and context params that they stand for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from pyllama.common.hub.locate import HubOptions
from pyllama.core.devices.placement import ALL_LAYERS
from pyllama.errors import UnsupportedError
from pyllama.files import StrPath
from pyllama.runtime import constants as c
from pyllama.runtime.params import kv_overrides, llama_context_params, llama_model_params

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
