"""Opens models on their devices, and describes them."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.devices import require_proven
from pyllama.core.devices.placement import ContextBudget, Offload, is_remote
from pyllama.core.loading.layout import Contents, Layout
from pyllama.core.loading.loader import LoadOptions, load_model
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, file_errors, freeing_on_failure
from pyllama.files import StrPath
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.shards import Shards
from pyllama.models import find_architecture
from pyllama.models.layouts.ollama import mend_ollama_layout
from pyllama.runtime import constants as c
from pyllama.runtime.offload import read_offload
from pyllama.runtime.params import check_params, checked_path, llama_model_params, override_values

_FILE_TYPES = {
    number: name.removeprefix("LLAMA_FTYPE_").partition("_")[2]
    for name, number in vars(c).items()
    if name.startswith("LLAMA_FTYPE_")
}
VOCAB_TYPES = {
    "none": c.LLAMA_VOCAB_TYPE_NONE,
    "no_vocab": c.LLAMA_VOCAB_TYPE_NONE,
    "test": c.LLAMA_VOCAB_TYPE_NONE,
    "llama": c.LLAMA_VOCAB_TYPE_SPM,
    "gpt2": c.LLAMA_VOCAB_TYPE_BPE,
    "gemma4": c.LLAMA_VOCAB_TYPE_BPE,
    "whitespace": c.LLAMA_VOCAB_TYPE_BPE,
    "hybriddna": c.LLAMA_VOCAB_TYPE_BPE,
    "bert": c.LLAMA_VOCAB_TYPE_WPM,
    "t5": c.LLAMA_VOCAB_TYPE_UGM,
    "rwkv": c.LLAMA_VOCAB_TYPE_RWKV,
    "plamo2": c.LLAMA_VOCAB_TYPE_PLAMO2,
    "plamo3": c.LLAMA_VOCAB_TYPE_PLAMO3,
}


def open_model(
    path: StrPath, params: llama_model_params, budget: ContextBudget | None = None, beside: Model | None = None
) -> Model:
    """Load a GGUF file. Its devices keep memory free for `budget`, and for the target model that it drafts `beside`."""
    return open_contents(Shards([checked_path(path)], use_mmap=params.use_mmap), params, budget, beside)


@freeing_on_failure
def open_contents(
    contents: Contents, params: llama_model_params, budget: ContextBudget | None = None, beside: Model | None = None
) -> Model:
    """As `open_model`, from shards or from tensors in memory."""
    check_params(params, llama_model_params, {"no_alloc": [False]}, ("no_host", "use_direct_io", "use_mlock"))
    offload = Offload() if params.vocab_only else read_offload(params, budget or ContextBudget())
    if beside:
        offload = offload._replace(promised=beside.placement.scratch, flag="-ngld")
    elif offload.budget.reserved and offload.devices and not is_remote(offload.devices[0]):
        offload = offload._replace(promised={offload.devices[0]: offload.budget.reserved})
    callback, user_data = params.progress_callback, params.progress_callback_user_data
    options = LoadOptions(
        vocab_only=params.vocab_only,
        check_tensors=params.check_tensors,
        overrides=override_values(params.kv_overrides or ()),
        progress=(lambda share: callback(share, user_data) not in (False, 0)) if callback else None,
        offload=offload,
    )
    with file_errors(contents.path):
        mend_ollama_layout(usual := Layout(contents, options.overrides))
    with _shared(contents, params) if offload.ranks else nullcontext():
        model = load_model(usual, find_architecture, CpuBackend(repack=params.use_extra_bufts), options)
    for device in model.placement.devices:  # one that was another process's a moment ago has not been tested
        require_proven(device)
    return replace(model, files=contents.stamps()) if isinstance(contents, Shards) else model


def _shared(contents: Contents, params: llama_model_params) -> AbstractContextManager[None]:
    from pyllama.runtime.mpi import current_job

    if not isinstance(contents, Shards):
        raise ArgumentError("a model that is split among ranks must be in a file, of which each has a copy")
    return current_job().sharing(contents, use_mmap=bool(params.use_mmap), repack=bool(params.use_extra_bufts))


def open_mtp_layer(model: Model, params: llama_model_params, path: StrPath | None = None) -> Model:
    """Load the model's own MTP layer, or else that of the file at `path`."""
    from pyllama.core.loading.mtp import mtp_model

    file = Shards([os.fspath(path)], use_mmap=params.use_mmap) if path else None
    return mtp_model(model, CpuBackend(repack=params.use_extra_bufts), file)


def describe(model: Model) -> str:
    """The architecture, the size and the file type, such as "llama 135M Q8_0"."""
    size = f"{model.n_params / 1e9:.1f}B" if model.n_params >= 1e9 else f"{model.n_params / 1e6:.0f}M"
    file_type = _FILE_TYPES.get(model.metadata.integer("general.file_type", -1))
    if not file_type and model.tensors:
        file_type = max(model.tensors.values(), key=lambda tensor: tensor.size).type.name
    return f"{model.metadata.string('general.architecture', 'unknown')} {size} {file_type or 'unknown'}"


def chat_template(model: Model, name: str | None = None) -> str | None:
    key = f"tokenizer.chat_template.{name}" if name else "tokenizer.chat_template"
    return model.metadata.string(key, "") or None


def scalar_metadata(metadata: Metadata) -> list[tuple[str, str]]:
    def spell(value: object) -> str:
        return (
            f"{value:f}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
        )

    return [(key, spell(value)) for key, value in metadata.items() if not isinstance(value, list | np.ndarray)]
