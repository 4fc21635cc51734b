"""MPNet, such as all-mpnet-base-v2: BERT with T5's relative position bias, for embeddings and ranking."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import PostNormEncoder, classifier_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.alibi import relative_position_buckets
from pyllama.core.weights import Table, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import index_constant

_BUCKETS, _REACH = 32, 128  # transformers uses these, whatever a config.json says


class MpNet(PostNormEncoder):
    name = "mpnet"
    hf_classes = ("MPNetModel", "MPNetForMaskedLM", "MPNetForSequenceClassification")
    hf_defaults: ClassVar = {"type_vocab_size": 1}
    hf_names: ClassVar = {
        "token_embd_norm": "embeddings.LayerNorm",
        **{f"attn_{part}": f"attention.attn.{part}" for part in "qkv"},
        "attn_output": "attention.attn.o",
        "attn_output_norm": "attention.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }
    learned_positions = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._buckets = index_constant(relative_position_buckets(_BUCKETS, _REACH, causal=False), _BUCKETS)

    def model_weights(self) -> Weights:
        bias = Table(_BUCKETS, self.hparams.n_head, hf="encoder.relative_attention_bias", keep_f32=True)
        return super().model_weights() | {"attn_rel_b": bias} | classifier_weights(self, "pooler.dense", "classifier")

    def position_bias(self, g: GraphBuilder) -> Tensor:
        return g.lookup(g.weights.attn_rel_b, self._buckets)

    @classmethod
    def first_position(cls, config: Metadata) -> int:
        return 2

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "relative_attention_num_buckets", _BUCKETS)
        return super().keys_from_hf(config)

    def declared_name(self, hf_name: str) -> str | None:
        return self.renamed(hf_name, {r"^mpnet\.": ""})
