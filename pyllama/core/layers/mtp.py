"""The weights around an MTP layer's block, and the keys that count such layers, as DeepSeek-V3 introduced them."""

from collections.abc import Collection
from typing import Any

from pyllama.core.hparams import Hparams
from pyllama.core.weights import Matrix, Table, Vector, Weights


def joining_weights(hp: Hparams) -> Weights:
    """What `Architecture.predict` reads. The model's own stand in for those that are optional."""
    return {
        "nextn.enorm": Vector(hp.n_embd, hf="enorm"),
        "nextn.hnorm": Vector(hp.n_embd, hf="hnorm"),
        "nextn.eh_proj": Matrix(hp.n_embd, 2 * hp.n_embd, hf="eh_proj"),
        "nextn.embed_tokens": Table(hp.n_vocab, hp.n_embd, hf="embed_tokens", optional=True),
        "nextn.shared_head_norm": Vector(hp.n_embd, hf="shared_head.norm", optional=True),
        "layer_output_norm": Vector(hp.n_embd, optional=True),  # the same norm, in some architectures' files
        "nextn.shared_head_head": Matrix(hp.n_vocab, hp.n_embd, hf="shared_head.head", optional=True),
    }


def count_mtp_layers(hf_names: Collection[str]) -> dict[str, Any]:
    """The setting, from a checkpoint's tensors: config.json may count an MTP layer that a fine-tune dropped."""
    return {"num_nextn_predict_layers": sum(name.endswith(".eh_proj.weight") for name in hf_names)}


def with_mtp_layers(keys: dict[str, Any], count: int) -> dict[str, Any]:
    """A file's `block_count` includes them."""
    return keys | {"block_count": keys["block_count"] + count, "nextn_predict_layers": count} if count else keys
