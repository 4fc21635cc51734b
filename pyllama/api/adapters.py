"""LoRA adapters and control vectors. Changing a context's leaves its memory as it was computed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from pyllama.api.context import core_context, llama_context, llama_get_model
from pyllama.api.handles import Handle, free, unwrap
from pyllama.api.model import llama_model
from pyllama.core.adapters import Lora
from pyllama.errors import ArgumentError, HandleError
from pyllama.files import StrPath
from pyllama.runtime.adapters import open_lora, set_control_vector, set_loras
from pyllama.runtime.model import scalar_metadata


@dataclass(frozen=True)
class _OpenLora:
    lora: Lora
    model: llama_model


class llama_adapter_lora(Handle[_OpenLora]):
    __slots__ = ()


def _opened(adapter: llama_adapter_lora) -> _OpenLora:
    opened = unwrap(adapter, llama_adapter_lora)
    try:
        unwrap(opened.model, llama_model)
    except HandleError:
        raise HandleError("this llama_adapter_lora has been freed with its model") from None
    return opened


def llama_adapter_lora_init(model: llama_model, path_lora: StrPath | bytes) -> llama_adapter_lora:
    """Read a GGUF adapter, which any of the model's contexts can then use."""
    lora = open_lora(unwrap(model, llama_model), path_lora, allow_alora=True)
    return llama_adapter_lora(_OpenLora(lora, model))


def llama_adapter_lora_free(adapter: llama_adapter_lora) -> None:
    """A context that has it set goes on using it."""
    free(adapter, llama_adapter_lora)


def _metadata(adapter: llama_adapter_lora) -> list[tuple[str, str]]:
    return scalar_metadata(_opened(adapter).lora.metadata)


def llama_adapter_meta_count(adapter: llama_adapter_lora) -> int:
    """The keys that are not arrays, which are all that the other metadata functions see."""
    return len(_metadata(adapter))


def llama_adapter_meta_val_str(adapter: llama_adapter_lora, key: str | bytes) -> str | None:
    return dict(_metadata(adapter)).get(os.fsdecode(key))


def llama_adapter_meta_key_by_index(adapter: llama_adapter_lora, i: int) -> str | None:
    items = _metadata(adapter)
    return items[i][0] if 0 <= i < len(items) else None


def llama_adapter_meta_val_str_by_index(adapter: llama_adapter_lora, i: int) -> str | None:
    items = _metadata(adapter)
    return items[i][1] if 0 <= i < len(items) else None


def llama_adapter_get_alora_n_invocation_tokens(adapter: llama_adapter_lora) -> int:
    return len(_opened(adapter).lora.invocation)


def llama_adapter_get_alora_invocation_tokens(adapter: llama_adapter_lora) -> list[int]:
    """The tokens from which on an activated LoRA is meant to be set. An ordinary one has none."""
    return list(_opened(adapter).lora.invocation)


def llama_set_adapters_lora(
    ctx: llama_context, adapters: Sequence[llama_adapter_lora] | None, scales: Sequence[float] | None
) -> int:
    """Replace the context's LoRA adapters with these, each at its scale. An empty list removes them. Gives 0."""
    core = core_context(ctx)
    if not isinstance(adapters, Sequence | None):
        raise ArgumentError(f"expected a list of adapters, but got {adapters!r:.80}")
    opened = [_opened(adapter) for adapter in adapters or ()]
    for at, each in enumerate(opened):
        if each.model is not llama_get_model(ctx):
            raise ArgumentError(f"adapter {at} was loaded for another model than this context's")
    set_loras(core, [each.lora for each in opened], scales)
    return 0


def llama_set_adapter_cvec(ctx: llama_context, data: ArrayLike | None, n_embd: int, il_start: int, il_end: int) -> int:
    """Add a vector to the output of each layer from `il_start` to `il_end`, inclusive. None removes them. Gives 0.

    `data` has `n_embd` floats for each layer, and starts with layer 1: layer 0 has none.
    """
    set_control_vector(core_context(ctx), data, n_embd, il_start, il_end)
    return 0
