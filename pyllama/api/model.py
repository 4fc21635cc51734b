"""Loading models, and asking about them."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from pyllama.api import constants as c
from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.api.offload import read_offload
from pyllama.api.params import check_params, checked_path, llama_model_params, override_values, require_type
from pyllama.api.vocab import llama_vocab
from pyllama.backends.cpu import CpuBackend
from pyllama.backends.devices import require_proven
from pyllama.core.devices.placement import ContextBudget, Offload, is_remote
from pyllama.core.loading.loader import Contents, LoadOptions, load_model
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, freeing_on_failure
from pyllama.files import StrPath
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.shards import Shards, shard_name
from pyllama.models import find_architecture

_ROPE_TYPES = {None: c.LLAMA_ROPE_TYPE_NONE, "interleaved": c.LLAMA_ROPE_TYPE_NORM, "halves": c.LLAMA_ROPE_TYPE_NEOX}
_FILE_TYPES = {
    number: name.removeprefix("LLAMA_FTYPE_").partition("_")[2]
    for name, number in vars(c).items()
    if name.startswith("LLAMA_FTYPE_")
}


class llama_model(Handle[Model]):
    __slots__ = ()


def core_model(model: llama_model) -> Model:
    return unwrap(model, llama_model)


def llama_model_load_from_file(path_model: StrPath | bytes, params: llama_model_params) -> llama_model:
    """Given any shard of a split model, it finds the others by their names."""
    return llama_model_load_from_splits([path_model], params)


def llama_model_load_from_splits(paths: Sequence[StrPath | bytes], params: llama_model_params) -> llama_model:
    """From all the shards, in order, whatever their names."""
    if not isinstance(paths, list | tuple) or not paths:
        raise ArgumentError(f"expected a list of paths, but got {paths!r:.80}")
    names = [checked_path(path) for path in paths]
    require_type(params, llama_model_params)
    return open_model(Shards(names, use_mmap=params.use_mmap), params)


def load_for(
    path: StrPath, params: llama_model_params, use: ContextBudget, beside: llama_model | None = None
) -> llama_model:
    """As llama_model_load_from_file, leaving room on the devices for that use, and for the model that it drafts for."""
    return open_model(Shards([checked_path(path)], use_mmap=params.use_mmap), params, use, beside)


def _shared(contents: Contents, params: llama_model_params) -> AbstractContextManager[None]:
    from pyllama.api.mpi import current_job

    if not isinstance(contents, Shards):
        raise ArgumentError("a model that is split among ranks must be in a file, of which each has a copy")
    return current_job().sharing(contents, use_mmap=bool(params.use_mmap), repack=bool(params.use_extra_bufts))


@freeing_on_failure
def open_model(
    contents: Contents, params: llama_model_params, use: ContextBudget | None = None, beside: llama_model | None = None
) -> llama_model:
    check_params(params, llama_model_params, {"no_alloc": [False]}, ("no_host", "use_direct_io", "use_mlock"))
    offload = Offload() if params.vocab_only else read_offload(params, use or ContextBudget())
    if beside:
        offload = offload._replace(promised=core_model(beside).placement.scratch, flag="-ngld")
    elif offload.use.reserved and offload.devices and not is_remote(offload.devices[0]):
        offload = offload._replace(promised={offload.devices[0]: offload.use.reserved})
    callback, user_data = params.progress_callback, params.progress_callback_user_data
    options = LoadOptions(
        vocab_only=params.vocab_only,
        check_tensors=params.check_tensors,
        overrides=override_values(params.kv_overrides or ()),
        progress=(lambda share: callback(share, user_data) not in (False, 0)) if callback else None,
        offload=offload,
    )
    with _shared(contents, params) if offload.ranks else nullcontext():
        model = load_model(contents, find_architecture, CpuBackend(repack=params.use_extra_bufts), options)
    for device in model.placement.devices:  # one that was another process's a moment ago has not been tested
        require_proven(device)
    if isinstance(contents, Shards):
        model = replace(model, files=contents.stamps())
    handle = llama_model(model)
    owned_by(handle).append(llama_vocab(model.vocab))
    return handle


def llama_split_path(path_prefix: StrPath | bytes, split_no: int, split_count: int) -> str:
    """`split_no` counts from zero."""
    return shard_name(checked_path(path_prefix), split_no, split_count)


def llama_split_prefix(split_path: StrPath | bytes, split_no: int, split_count: int) -> str | None:
    """None unless the path is that shard's."""
    path, ending = checked_path(split_path), shard_name("", split_no, split_count)
    return path.removesuffix(ending) or None if path.endswith(ending) else None


def llama_model_free(model: llama_model) -> None:
    """Frees its vocabulary too. Its contexts go on working, and keep the weights until they are freed."""
    free(model, llama_model)


def llama_model_get_vocab(model: llama_model) -> llama_vocab:
    core_model(model)
    vocab: llama_vocab = owned_by(model)[0]
    return vocab


def llama_model_n_ctx_train(model: llama_model) -> int:
    return core_model(model).hparams.n_ctx_train


def llama_model_n_embd(model: llama_model) -> int:
    return core_model(model).hparams.n_embd


def llama_model_n_embd_inp(model: llama_model) -> int:
    """The width of a batch's `embd`."""
    return core_model(model).architecture.n_embd_inp


def llama_model_n_embd_out(model: llama_model) -> int:
    """The width of the embeddings that it gives."""
    return core_model(model).architecture.n_embd_out


def llama_model_n_layer(model: llama_model) -> int:
    return core_model(model).hparams.n_layer


def llama_model_n_head(model: llama_model) -> int:
    return core_model(model).hparams.n_head


def llama_model_n_head_kv(model: llama_model) -> int:
    return core_model(model).hparams.n_head_kv


def llama_model_n_swa(model: llama_model) -> int:
    """The width of its sliding window, or 0."""
    return max((attention.window for attention in core_model(model).architecture.attentions.values()), default=0)


def llama_model_n_cls_out(model: llama_model) -> int:
    """The scores that rank pooling gives."""
    return core_model(model).architecture.n_cls_out


def llama_model_cls_label(model: llama_model, i: int) -> str | None:
    labels = core_model(model).architecture.labels
    return labels[i] if 0 <= i < len(labels) else None


def llama_model_has_encoder(model: llama_model) -> bool:
    """Whether it needs llama_encode. As in llama.cpp, bert does not: llama_decode runs it too."""
    return core_model(model).architecture.has_encoder


def llama_model_has_decoder(model: llama_model) -> bool:
    """Whether llama_decode runs it."""
    return core_model(model).architecture.has_decoder


def llama_model_decoder_start_token(model: llama_model) -> int:
    """-1 unless it has both an encoder and a decoder."""
    return core_model(model).architecture.decoder_start_token


def llama_model_is_recurrent(model: llama_model) -> bool:
    return core_model(model).architecture.is_recurrent


def llama_model_is_hybrid(model: llama_model) -> bool:
    return core_model(model).architecture.is_hybrid


def llama_model_is_diffusion(model: llama_model) -> bool:
    return core_model(model).architecture.is_diffusion


def llama_model_rope_type(model: llama_model) -> int:
    architecture = core_model(model).architecture
    if axes := architecture.rope_axes:
        return c.LLAMA_ROPE_TYPE_IMROPE if axes.interleaved else c.LLAMA_ROPE_TYPE_MROPE
    return _ROPE_TYPES[architecture.rope_style]


def llama_model_rope_freq_scale_train(model: llama_model) -> float:
    rope = core_model(model).architecture.rope
    return rope.freq_scale if rope else 1.0


def llama_model_size(model: llama_model) -> int:
    """The bytes of its tensors."""
    return core_model(model).nbytes


def llama_model_n_params(model: llama_model) -> int:
    return core_model(model).n_params


def llama_model_desc(model: llama_model) -> str:
    """The architecture, the size and the file type, such as "llama 135M Q8_0"."""
    loaded = core_model(model)
    size = f"{loaded.n_params / 1e9:.1f}B" if loaded.n_params >= 1e9 else f"{loaded.n_params / 1e6:.0f}M"
    file_type = _FILE_TYPES.get(loaded.metadata.integer("general.file_type", -1))
    if not file_type and loaded.tensors:
        file_type = max(loaded.tensors.values(), key=lambda tensor: tensor.size).type.name
    return f"{loaded.metadata.string('general.architecture', 'unknown')} {size} {file_type or 'unknown'}"


def llama_model_chat_template(model: llama_model, name: str | None) -> str | None:
    """The template of that name, or the default one for None."""
    key = f"tokenizer.chat_template.{name}" if name else "tokenizer.chat_template"
    return core_model(model).metadata.string(key, "") or None


def scalar_metadata(metadata: Metadata) -> list[tuple[str, str]]:
    def spell(value: object) -> str:
        return (
            f"{value:f}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
        )

    return [(key, spell(value)) for key, value in metadata.items() if not isinstance(value, list | np.ndarray)]


def llama_model_meta_key_str(key: int) -> str | None:
    """The GGUF key for one of the LLAMA_MODEL_META_KEY constants."""
    prefix = "LLAMA_MODEL_META_KEY_SAMPLING_"
    names = (name.removeprefix(prefix) for name, number in vars(c).items() if name.startswith(prefix) and number == key)
    return next((f"general.sampling.{name.lower()}" for name in names), None)


def llama_model_meta_count(model: llama_model) -> int:
    """The keys that are not arrays, which are all that the other metadata functions see."""
    return len(scalar_metadata(core_model(model).metadata))


def llama_model_meta_val_str(model: llama_model, key: str | bytes) -> str | None:
    return dict(scalar_metadata(core_model(model).metadata)).get(os.fsdecode(key))


def llama_model_meta_key_by_index(model: llama_model, i: int) -> str | None:
    items = scalar_metadata(core_model(model).metadata)
    return items[i][0] if 0 <= i < len(items) else None


def llama_model_meta_val_str_by_index(model: llama_model, i: int) -> str | None:
    items = scalar_metadata(core_model(model).metadata)
    return items[i][1] if 0 <= i < len(items) else None
