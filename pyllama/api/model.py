"""Loading models, and asking about them."""

import os
from collections.abc import Sequence

from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.api.vocab import llama_vocab
from pyllama.core.model import Model
from pyllama.errors import ArgumentError
from pyllama.files import StrPath
from pyllama.ggml.gguf.shards import Shards, shard_name
from pyllama.runtime import constants as c
from pyllama.runtime.model import chat_template, describe, open_contents, scalar_metadata
from pyllama.runtime.params import checked_path, llama_model_params, require_type

_ROPE_TYPES = {None: c.LLAMA_ROPE_TYPE_NONE, "interleaved": c.LLAMA_ROPE_TYPE_NORM, "halves": c.LLAMA_ROPE_TYPE_NEOX}


class llama_model(Handle[Model]):
    __slots__ = ()


def core_model(model: llama_model) -> Model:
    """The model that a handle stands for."""
    return unwrap(model, llama_model)


def model_handle(model: Model) -> llama_model:
    """A new handle, through which the flat functions reach `model`."""
    handle = llama_model(model)
    owned_by(handle).append(llama_vocab(model.vocab))
    return handle


def llama_model_default_params() -> llama_model_params:
    return llama_model_params()


def llama_model_load_from_file(path_model: StrPath | bytes, params: llama_model_params) -> llama_model:
    """Given any shard of a split model, it finds the others by their names."""
    return llama_model_load_from_splits([path_model], params)


def llama_model_load_from_splits(paths: Sequence[StrPath | bytes], params: llama_model_params) -> llama_model:
    """From all the shards, in order, whatever their names."""
    if not isinstance(paths, list | tuple) or not paths:
        raise ArgumentError(f"expected a list of paths, but got {paths!r:.80}")
    names = [checked_path(path) for path in paths]
    require_type(params, llama_model_params)
    return model_handle(open_contents(Shards(names, use_mmap=params.use_mmap), params))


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
    return core_model(model).n_embd_out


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
    if mrope := architecture.mrope:
        return c.LLAMA_ROPE_TYPE_IMROPE if mrope.interleaved else c.LLAMA_ROPE_TYPE_MROPE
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
    return describe(core_model(model))


def llama_model_chat_template(model: llama_model, name: str | None) -> str | None:
    """The template of that name, or the default one for None."""
    return chat_template(core_model(model), name)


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
