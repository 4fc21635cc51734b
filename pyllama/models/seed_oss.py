"""Seed-OSS: the Llama block, with biases on queries, keys and values."""

from typing import ClassVar

from pyllama.core.layers.transformer import Transformer


class SeedOss(Transformer):
    name = "seed_oss"
    hf_classes = ("SeedOssForCausalLM",)
    hf_defaults: ClassVar = {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 524288}
    rope_style = "halves"
    ffn_norm = "post_attention_norm"
