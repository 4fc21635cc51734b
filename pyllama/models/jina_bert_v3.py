"""jina-embeddings-v3: XLM-RoBERTa with RoPE. Its adapters for tasks are files of their own, for --lora."""

from typing import Any, ClassVar

from pyllama.core.layers.encoder import PostNormEncoder
from pyllama.core.positions.rope import rope_keys_from_hf
from pyllama.ggml.gguf.metadata import Metadata

_AUTHORS_NAMES = {
    r"^roberta\.": "",
    r"^emb_ln\.": "embeddings.LayerNorm.",
    r"^encoder\.layers\.": "layers.",
    r"\.mixer\.out_proj\.": ".self_attn.o_proj.",
    r"\.norm1\.": ".post_attention_layernorm.",
    r"\.norm2\.": ".post_mlp_layernorm.",
}


class JinaBertV3(PostNormEncoder):
    name = "jina-bert-v3"
    hf_classes = ("JinaEmbeddingsV3Model", "JinaEmbeddingsV3ForMaskedLM")
    hf_layers = "layers"
    hf_defaults: ClassVar = {
        "max_position_embeddings": 8194,
        "layer_norm_eps": 1e-5,
        "type_vocab_size": 1,
        "rope_theta": 20000.0,
    }
    hf_names: ClassVar = {
        "token_embd_norm": "embeddings.LayerNorm",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        "attn_qkv": "mixer.Wqkv",
        "attn_output": "self_attn.o_proj",
        "attn_output_norm": "post_attention_layernorm",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "post_mlp_layernorm",
    }
    rope_style = "halves"

    @classmethod
    def first_position(cls, config: Metadata) -> int:
        """It has no table, but max_position_embeddings still counts the rows that RoBERTa leaves unused."""
        return 2

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | rope_keys_from_hf(config)

    def declared_name(self, hf_name: str) -> str | None:
        return self.renamed(hf_name, _AUTHORS_NAMES)
