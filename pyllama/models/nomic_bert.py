"""nomic-embed-text v1 and v1.5: BERT with RoPE in place of learned positions, and a gated feed-forward."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import PostNormEncoder
from pyllama.core.layers.standard import gated_ffn_weights, require_setting
from pyllama.core.positions.rope import rope_keys_from_hf
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_ONLY_SETTINGS = {
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
}


def _rope_keys(config: Metadata) -> dict[str, Any]:
    """Dynamic scaling changes nothing within the trained length, which the file gives as its context."""
    given = config.get("rope_parameters") or {}
    if isinstance(given, dict) and given.get("rope_type") == "dynamic":
        given = {"rope_theta": given.get("rope_theta")}
    base = config.number("rope_theta", config.number("rotary_emb_base", 1000.0))
    return rope_keys_from_hf(Metadata({**config, "rope_theta": base, "rope_parameters": given}))


class NomicBert(PostNormEncoder):
    name = "nomic-bert"
    hf_classes = ("NomicBertModel", "NomicBertForMaskedLM", "NomicBertForPreTraining")
    hf_layers = "encoder.layers"
    hf_names: ClassVar = {
        "token_embd_norm": "emb_ln",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    }
    rope_style = "halves"

    def ffn_weights(self, layer: int) -> Weights:
        return gated_ffn_weights(self.hparams, hf="")

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, x, "silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """Nomic's own configs name the sizes as GPT-2's do, and transformers' as BERT's."""
        for key, only in _ONLY_SETTINGS.items():
            require_setting(config, key, only)

        def size(own: str, other: str) -> int:
            return config.count(own if own in config else other)

        longest = config.count("n_positions", config.count("max_position_embeddings", 2048))
        n_embd, n_head = size("n_embd", "hidden_size"), size("n_head", "num_attention_heads")
        head_dim = config.count("head_dim", n_embd // n_head)
        return _rope_keys(config) | {
            "block_count": size("n_layer", "num_hidden_layers"),
            "context_length": min(longest, config.count("max_trained_positions", 2048)),
            "embedding_length": n_embd,
            "feed_forward_length": size("n_inner", "intermediate_size"),
            "attention.head_count": n_head,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", config.number("layer_norm_eps", 1e-12)),
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": config.count("type_vocab_size", 2),
        }

    def declared_name(self, hf_name: str) -> str | None:
        return self.renamed(hf_name, {r"^(nomic_)?bert\.": ""})
