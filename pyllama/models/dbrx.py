"""DBRX: a mixture of experts, with layer norms and with queries, keys and values held within a limit."""

from dataclasses import replace
from typing import Any

from pyllama.core.layers.classic import fused_attention_weights, read_clamp
from pyllama.core.layers.experts import Routing, router_weight
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import rope_keys_from_hf
from pyllama.core.weights import ExpertStack, Matrix, Weights, transposed
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata


def _section(config: Metadata, key: str) -> Metadata:
    """Nulls stay, since a null moe_normalize_expert_weights is not its default."""
    if not isinstance(section := config.get(key), dict):
        raise ModelFileError(f"{key} must be an object, but is {section!r:.60}")
    return Metadata(section)


class Dbrx(Transformer):
    name = "dbrx"
    hf_classes = ("DbrxForCausalLM",)
    hf_prefix = "transformer."
    hf_layers = "blocks"
    hf_embedding, hf_output_norm = "wte", "norm_f"
    hf_attn_norm, hf_ffn_norm = "norm_attn_norm.norm_1", "norm_attn_norm.norm_2"
    ffn_norm = "attn_output_norm"
    rope_style = "halves"
    centered_norms = True
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=True)
        self.clamp = read_clamp(metadata, self.name)

    def model_weights(self) -> Weights:
        return super().model_weights() | {"output": Matrix(self.hparams.n_vocab, self.hparams.n_embd, hf="lm_head")}

    def attention_weights(self, layer: int) -> Weights:
        return fused_attention_weights(self.hparams, "norm_attn_norm.attn.Wqkv", "norm_attn_norm.attn.out_proj")

    def ffn_weights(self, layer: int) -> Weights:
        hp, count, width = self.hparams, self.routing.count, self.routing.width
        wide = ExpertStack(count, width, hp.n_embd, hf="ffn.experts.mlp", hf_shape=(count * width, hp.n_embd))
        return {
            "ffn_gate_inp": router_weight(self.routing, hp.n_embd, "ffn.router.layer"),
            "ffn_gate_exps": replace(wide, hf_suffix=".w1"),
            "ffn_up_exps": replace(wide, hf_suffix=".v1"),
            "ffn_down_exps": replace(wide, rows=hp.n_embd, columns=width, hf_suffix=".w2", from_hf=transposed),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        attention, ffn = _section(config, "attn_config"), _section(config, "ffn_config")
        require_setting(ffn, "ffn_act_fn", {"name": "silu"}, None)
        require_setting(ffn, "moe_normalize_expert_weights", 1)
        return {
            "block_count": config.count("n_layers"),
            "context_length": config.count("max_seq_len", 2048),
            "embedding_length": config.count("d_model"),
            "feed_forward_length": ffn.count("ffn_hidden_size"),
            "attention.head_count": config.count("n_heads"),
            "attention.head_count_kv": attention.count("kv_n_heads", 1),
            "attention.clamp_kqv": attention.number("clip_qkv") if attention.get("clip_qkv") else 0.0,
            "attention.layer_norm_epsilon": 1e-5,
            "expert_count": ffn.count("moe_num_experts", 4),
            "expert_used_count": ffn.count("moe_top_k", 1),
            **rope_keys_from_hf(Metadata({"rope_theta": attention.number("rope_theta", 10000.0), **config})),
        }
