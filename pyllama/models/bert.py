"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, such as MiniLM, E5 and BGE: embeddings and ranking, but no generation."""

from typing import Any, ClassVar

from pyllama.core.builder import RowBuilder
from pyllama.core.layers.encoder import PostNormEncoder, class_scores, classifier_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Layer, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_DISTILBERT_NAMES = {
    r"^vocab_.*": "lm_head.",
    r"^transformer\.": "encoder.",
    r"^pre_classifier\.": "pooler.dense.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}


def _respelled(config: Metadata) -> Metadata:
    """DistilBERT's config.json, as BERT's would say the same."""
    sizes = {"hidden_size": "dim", "intermediate_size": "hidden_dim"}
    sizes |= {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
    fixed = {"hidden_act": config.string("activation", "gelu"), "layer_norm_eps": 1e-12, "type_vocab_size": 1}
    return Metadata({**config, **fixed, **{key: config.count(own) for key, own in sizes.items()}})


class Bert(PostNormEncoder):
    name = "bert"
    hf_classes = tuple(
        family + task
        for family in ("Bert", "Roberta", "XLMRoberta", "DistilBert")
        for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
    )
    hf_names: ClassVar = {
        "token_embd_norm": "embeddings.LayerNorm",
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }
    learned_positions = True

    def model_weights(self) -> Weights:
        return super().model_weights() | classifier_weights(self, "pooler.dense", "classifier")

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        if not w.get("cls"):
            raise UnsupportedError(
                "this file cannot rank: it lacks BERT's pooler (cls.weight), which llama.cpp's converter drops, so its "
                "scores would be wrong; run the original checkpoint with -hf, or convert it with llama-convert"
            )
        # llama.cpp takes no name for DistilBERT's ReLU. Only its files lack token types.
        is_distilbert = not w.get("token_types") and f"{self.name}.classifier.activation" not in self._metadata
        return class_scores(g, w, x, "relu" if is_distilbert else self.head_activation)

    @classmethod
    def first_position(cls, config: Metadata) -> int:
        """RoBERTa's positions start after the id of its padding."""
        return config.integer("pad_token_id", 1) + 1 if "Roberta" in config["architectures"][0] else 0

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "position_embedding_type", "absolute")
        return super().keys_from_hf(_respelled(config) if config["architectures"][0].startswith("Distil") else config)

    def declared_name(self, hf_name: str) -> str | None:
        return self.renamed(hf_name, {r"^(bert|roberta|distilbert)\.": "", **_DISTILBERT_NAMES})
