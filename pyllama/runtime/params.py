"""The parameter structs, with the fields and defaults of llama.h, and the checks of a caller's arguments."""

import logging
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyllama.backends.cpu.host import default_threads
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c

log = logging.getLogger(__name__)

_FIELD_TYPES: dict[object, tuple[type, ...]] = {int: (numbers.Integral,), float: (numbers.Real,)}


@dataclass(slots=True)
class llama_model_kv_override:
    """`tag` says which of the values replaces the file's."""

    tag: int = c.LLAMA_KV_OVERRIDE_TYPE_INT
    key: str = ""
    val_i64: int = 0
    val_f64: float = 0.0
    val_bool: bool = False
    val_str: str = ""


@dataclass(slots=True)
class llama_model_tensor_buft_override:
    """Tensors in whose names the regular expression is found go to `buft`: "CPU", or a device or its name."""

    pattern: str = ""
    buft: Any = "CPU"


@dataclass(slots=True)
class llama_model_params:
    devices: Sequence[Any] | None = None  # or their names; by default, every GPU
    tensor_buft_overrides: Sequence[llama_model_tensor_buft_override] | None = None
    n_gpu_layers: int = -1  # as many as fit; -2 is all
    split_mode: int = c.LLAMA_SPLIT_MODE_LAYER
    main_gpu: int = 0
    tensor_split: Sequence[float] | None = None
    progress_callback: Callable[[float, Any], bool] | None = None
    progress_callback_user_data: Any = None
    kv_overrides: Sequence[llama_model_kv_override] | None = None
    vocab_only: bool = False
    use_mmap: bool = True
    use_direct_io: bool = False
    use_mlock: bool = False
    check_tensors: bool = False
    use_extra_bufts: bool = True  # repack the weights
    no_host: bool = False
    no_alloc: bool = False


@dataclass(slots=True)
class llama_sampler_seq_config:
    seq_id: int = 0
    sampler: Any = None


@dataclass(slots=True)
class llama_context_params:
    n_ctx: int = 512
    n_batch: int = 2048
    n_ubatch: int = 512
    n_seq_max: int = 1
    n_rs_seq: int = 0
    n_threads: int = field(default_factory=default_threads)
    n_threads_batch: int = field(default_factory=default_threads)
    ctx_type: int = c.LLAMA_CONTEXT_TYPE_DEFAULT
    rope_scaling_type: int = c.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED
    pooling_type: int = c.LLAMA_POOLING_TYPE_UNSPECIFIED
    attention_type: int = c.LLAMA_ATTENTION_TYPE_UNSPECIFIED
    flash_attn_type: int = c.LLAMA_FLASH_ATTN_TYPE_AUTO
    rope_freq_base: float = 0.0
    rope_freq_scale: float = 0.0
    yarn_ext_factor: float = -1.0
    yarn_attn_factor: float = -1.0
    yarn_beta_fast: float = -1.0
    yarn_beta_slow: float = -1.0
    yarn_orig_ctx: int = 0
    defrag_thold: float = -1.0
    cb_eval: Callable[..., bool] | None = None
    cb_eval_user_data: Any = None
    type_k: int = c.GGML_TYPE_F16
    type_v: int = c.GGML_TYPE_F16
    abort_callback: Callable[[Any], bool] | None = None
    abort_callback_data: Any = None
    embeddings: bool = False
    offload_kqv: bool = True
    no_perf: bool = True
    op_offload: bool = True
    swa_full: bool = False
    kv_unified: bool = False
    samplers: Sequence[llama_sampler_seq_config] | None = None


def require_type(value: object, kind: type, name: str = "") -> None:
    if not isinstance(value, kind):
        raise ArgumentError(f"expected a {name or kind.__name__}, but got {value!r:.80}")


def checked_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"{path!r:.80} is not a path")
    return os.fsdecode(path)


def _override(key: str, value: object) -> llama_model_kv_override:
    if isinstance(value, bool):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_BOOL, key, val_bool=value)
    if isinstance(value, numbers.Integral):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_INT, key, val_i64=int(value))
    if isinstance(value, numbers.Real):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_FLOAT, key, val_f64=float(value))
    if isinstance(value, str):
        return llama_model_kv_override(c.LLAMA_KV_OVERRIDE_TYPE_STR, key, val_str=value)
    raise ArgumentError(f"the override of {key} must be a bool, a number or a string, not {value!r:.60}")


def kv_overrides(values: Mapping[str, object]) -> list[llama_model_kv_override]:
    """The overrides of a model's keys, from plain values."""
    return [_override(key, value) for key, value in values.items()]


def override_values(given: Sequence[llama_model_kv_override]) -> dict[str, Any]:
    values = {}
    for override in given:
        require_type(override, llama_model_kv_override)
        choices = (int(override.val_i64), float(override.val_f64), bool(override.val_bool), as_text(override.val_str))
        if override.tag not in range(len(choices)):
            raise ArgumentError(f"the override of {override.key} has the unknown tag {override.tag}")
        values[as_text(override.key)] = choices[override.tag]
    return values


def check_params(params: Any, kind: type, refused: dict[str, Collection[Any]], without_effect: Collection[str]) -> None:
    """Check a struct. `refused` has the only values that some fields take. One `without_effect` is logged if set."""
    require_type(params, kind)
    for known in fields(params):
        value = getattr(params, known.name)
        if not isinstance(value, _FIELD_TYPES.get(known.type, object)):
            raise ArgumentError(f"{known.name} must be of type {known.type.__name__}, but is {value!r}")  # type: ignore[union-attr]
        if known.name in refused and value not in refused[known.name]:
            raise UnsupportedError(f"{known.name}={value!r} is not supported")
        if known.name in without_effect and (value is not None if known.default is None else value != known.default):
            log.info("%s=%r has no effect here", known.name, value)


def finite_floats(name: str, values: ArrayLike) -> Floats:
    """A float32 copy."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} must be an array of numbers, not {values!r:.60}") from None
    if not np.isfinite(array).all():
        raise ArgumentError(f"{name} holds NaN or infinity")
    return array
