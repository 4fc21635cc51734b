"""What the dense models from GPT-2 to OLMo share. They differ mostly in where their norms sit, and in their names."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import hf_rope_parameters, rotated_width
from pyllama.core.weights import Layer, Matrix, Weights, row_part
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_ACTIVATIONS: dict[str, ops.Activation] = {  # by their names in transformers
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "relu2": "relu_squared",
}
_OLDER_SPELLINGS = {
    "hidden_size": "n_embd n_embed d_model model_dim",
    "intermediate_size": "n_inner ffn_hidden_size",
    "num_hidden_layers": "n_layer n_layers num_transformer_layers",
    "num_attention_heads": "n_head n_heads",
    "max_position_embeddings": "n_positions max_seq_len max_context_length seq_length model_max_length",
    "rms_norm_eps": "layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon",
    "hidden_act": "activation_function activation activation_fn_name",
    "rope_theta": "rotary_emb_base rope_freq_constant",
    "partial_rotary_factor": "rotary_pct rope_pct",
}


class Classic(Transformer):
    """A transformer whose feed-forward may have no gate, and whose config.json may use older spellings."""

    usual_settings: ClassVar[dict[str, Any]] = {}  # as hf_defaults, for keys that have older spellings
    has_own_output: ClassVar[bool] = False  # its files never tie it to the embedding
    usual_activation: ClassVar[str] = "silu"  # as transformers names it; for files that name none

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        named = metadata.string(key := f"{self.name}.hidden_activation", self.usual_activation)
        require_setting(metadata, key, *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[named]

    def model_weights(self) -> Weights:
        own = {"output": own_output(self.hparams, self.hf_embedding)} if self.has_own_output else {}
        return super().model_weights() | own

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, x, self.activation) if w.get("ffn_gate") else g.ffn(w, x, self.activation)

    @classmethod
    def respelled(cls, config: Metadata) -> Metadata:
        """A config.json, with its defaults, as a Llama's would say the same."""
        older = {
            key: config[name]
            for key, names in _OLDER_SPELLINGS.items()
            for name in names.split()[::-1]
            if name in config
        }
        given = Metadata(
            {"rms_norm_eps": 1e-5, "hidden_act": cls.usual_activation, **cls.usual_settings, **older, **config}
        )
        return Metadata({"intermediate_size": 4 * given.count("hidden_size"), **given})

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        config = cls.respelled(config)
        keys = standard_keys_from_hf(config)
        require_setting(config, "hidden_act", *_ACTIVATIONS)
        if _ACTIVATIONS[config["hidden_act"]] != _ACTIVATIONS[cls.usual_activation]:
            keys["hidden_activation"] = config["hidden_act"]
        if cls.centered_norms:
            keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
        if not cls.rope_style:
            return {key: value for key, value in keys.items() if not key.startswith("rope.")}
        if (kind := hf_rope_parameters(config)[0]) not in ("default", "linear", "yarn"):
            raise UnsupportedError(f"RoPE scaling of type {kind!r} is not supported in {cls.name}")
        return keys | {"rope.dimension_count": rotated_width(config, keys["attention.key_length"])}


class ParallelResidual(Classic):
    """Attention and feed-forward both read the one norm's output, unless the layer has an `ffn_norm` too."""

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y, second = g.norm(x, w.attn_norm), w.get("ffn_norm")
        x = x + self.self_attention(g, w, y)
        return x + self.feed_forward(g, w, g.norm(x, second) if second else y)


def read_clamp(metadata: Metadata, arch: str) -> float:
    limit = metadata.number(f"{arch}.attention.clamp_kqv", 0.0)
    return limit if limit > 0 else math.inf


def section(config: Metadata, key: str) -> Metadata:
    """An object within a config.json. As there, a null counts as a missing key."""
    if not isinstance(inner := config.get(key, {}), dict):
        raise ModelFileError(f"{key} must be an object, but is {inner!r:.60}")
    return Metadata({name: value for name, value in inner.items() if value is not None})


def own_output(hp: Hparams, embedding: str, *, bias: bool = False) -> Matrix:
    """For the models whose files always have one. A checkpoint that ties it gives a copy of `embedding`."""
    tied = Matrix(hp.n_vocab, hp.n_embd, hf=embedding)
    return Matrix(hp.n_vocab, hp.n_embd, hf="lm_head", otherwise=tied, bias=bias)


def plain_ffn_weights(hp: Hparams, up: str, down: str, *, bias: bool = False) -> Weights:
    return {
        "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf=up, bias=bias),
        "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf=down, bias=bias),
    }


def _ungrouped(rows: Floats, hp: Hparams) -> Floats:
    groups = rows.reshape(hp.n_head_kv, -1, hp.head_dim, *rows.shape[1:])
    parts = groups[:, :-2], groups[:, -2], groups[:, -1]
    return np.concatenate([part.reshape(-1, *rows.shape[1:]) for part in parts])


def fused_attention_weights(
    hp: Hparams, qkv: str, output: str, *, grouped: bool = False, bias: bool = False
) -> Weights:
    """A file has all queries, all keys and all values. A `grouped` checkpoint has a group's queries, key and value."""
    reorder = partial(_ungrouped, hp=hp) if grouped and hp.n_head_kv > 1 else None
    return {
        "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd, hf=qkv, from_hf=reorder, bias=bias),
        "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf=output, bias=bias),
    }


def matrix_part(hf: str, shape: tuple[int, int], index: int, count: int, **options: Any) -> Matrix:
    """One of the `count` matrices of this shape that a checkpoint holds one above another."""
    rows, columns = shape
    return Matrix(rows, columns, hf=hf, hf_shape=(count * rows, columns), from_hf=row_part(index, count), **options)
