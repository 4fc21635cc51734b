"""GPT-2: learned positions, layer norms, one matrix for queries, keys and values, and biases throughout."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Matrix, Table, Weights, transposed
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


def _conv1d(rows: int, columns: int, hf: str) -> Matrix:
    return Matrix(rows, columns, hf=hf, hf_shape=(columns, rows), from_hf=transposed, bias=True)


class Gpt2(Transformer):
    name = "gpt2"
    hf_classes: ClassVar[tuple[str, ...]] = ("GPT2LMHeadModel",)
    hf_prefix, hf_layers = "transformer.", "h"
    hf_ignored: ClassVar[tuple[str, ...]] = (".attn.bias", ".attn.masked_bias")  # the causal mask
    centered_norms = norm_biases = learned_positions = True
    hf_embedding, hf_output_norm = "wte", "ln_f"
    hf_attn_norm, hf_ffn_norm = "ln_1", "ln_2"

    def model_weights(self) -> Weights:
        positions = Table(self.hparams.n_ctx_train, self.hparams.n_embd, keep_f32=True, hf="wpe")
        return super().model_weights() | {"position_embd": positions}

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_qkv": _conv1d(hp.qkv_rows, hp.n_embd, "attn.c_attn"),
            "attn_output": _conv1d(hp.n_embd, hp.n_head * hp.value_dim, "attn.c_proj"),
        }

    def ffn_weights(self, layer: int) -> Weights:
        n_embd, n_ff = self.hparams.n_embd, self.hparams.n_ff
        return {"ffn_up": _conv1d(n_ff, n_embd, "mlp.c_fc"), "ffn_down": _conv1d(n_embd, n_ff, "mlp.c_proj")}

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return super().embed(g, w) + g.lookup(w.position_embd, g.inputs.positions)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.ffn(w, x, "gelu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        require_setting(config, "scale_attn_weights", True)
        require_setting(config, "scale_attn_by_inverse_layer_idx", False)
        return {
            "block_count": config.count("n_layer"),
            "context_length": config.count("n_positions", 1024),
            "embedding_length": config.count("n_embd"),
            "feed_forward_length": config.count("n_inner", 4 * config.count("n_embd")),
            "attention.head_count": config.count("n_head"),
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
        }
