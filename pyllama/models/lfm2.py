"""LFM2 and LFM2.5, with their ColBERT and bidirectional models: gated short convolutions, and a little attention."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import centered_conv
from pyllama.core.layers.hybrid import in_layers, layer_kinds, listed_layers
from pyllama.core.layers.mamba import conv_weights, convolve, split
from pyllama.core.layers.standard import attention_weights, embedding_weights, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape, round_up


class Lfm2(Transformer):
    name = "lfm2"
    hf_classes: ClassVar[tuple[str, ...]] = (
        "Lfm2ForCausalLM",
        "LFM2ForCausalLM",
        "Lfm2Model",
        "Lfm2BidirectionalModel",
    )
    rope_style = "halves"
    sizes_vary = True
    hf_attn_norm, hf_ffn_norm = "operator_norm", "ffn_norm"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.conv_width = metadata.count(f"{self.name}.shortconv.l_cache")
        self.windows = [metadata.integer(f"{self.name}.attention.sliding_window", 0)] * self.hparams.n_layer
        if not self.causal:
            self.generates = False
            if self.conv_width % 2 == 0:
                raise UnsupportedError(f"shortconv.l_cache is {self.conv_width}, but a centred one must be odd")

    def states(self, layer: int) -> dict[str, Shape]:
        looks_back = self.causal and layer not in self.attentions
        return {"conv": (self.conv_width - 1, self.hparams.n_embd)} if looks_back else {}

    def model_weights(self) -> Weights:
        weights = embedding_weights(self.hparams)
        return {"token_embd_norm": replace(weights.pop("output_norm"), hf="embedding_norm"), **weights}

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        if layer in self.attentions:
            mixer = attention_weights(hp, "self_attn")
            mixer["attn_output"] = replace(mixer["attn_output"], hf="self_attn.out_proj")
            mixer |= {f"attn_{part}_norm": Vector(hp.head_dim, hf=f"self_attn.{part}_layernorm") for part in "qk"}
        else:
            mixer = conv_weights("shortconv.conv", hp.n_embd, self.conv_width, "conv.conv")
            mixer["shortconv.in_proj"] = Matrix(3 * hp.n_embd, hp.n_embd, hf="conv.in_proj")
            mixer["shortconv.out_proj"] = Matrix(hp.n_embd, hp.n_embd, hf="conv.out_proj")
        return mixer

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        return {
            "ffn_gate": Matrix(hp.n_ff, hp.n_embd, hf="feed_forward.w1"),
            "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf="feed_forward.w3"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="feed_forward.w2"),
        }

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if g.layer in self.attentions:
            return super().self_attention(g, w, x)
        widen, conv, narrow = (getattr(w, f"shortconv.{name}") for name in ("in_proj", "conv", "out_proj"))
        gate_in, gate_out, y = split(g.linear(x, widen), *[self.hparams.n_embd] * 3)
        return g.linear(gate_out * (convolve if self.causal else centered_conv)(g, conv, gate_in * y), narrow)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, w.token_embd_norm)  # its name in a file is misleading

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        n_ff = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            n_ff = int(config.number("block_ffn_dim_multiplier", 1.0) * (2 * n_ff // 3))
            n_ff = round_up(n_ff, config.count("block_multiple_of", 256))
        given = {"intermediate_size": n_ff, "rms_norm_eps": config.number("norm_eps", 1e-5)}
        keys = standard_keys_from_hf(
            Metadata({"rope_theta": 1e6, "max_position_embeddings": 128000, **config, **given})
        )
        if "layer_types" in config:
            kinds = layer_kinds(config, "layer_types", ("conv", "full_attention"), keys["block_count"])
            attends = [kind != "conv" for kind in kinds]
        else:
            attends = listed_layers(config, "full_attn_idxs", keys["block_count"], usual=True)
        keys["attention.head_count_kv"] = in_layers(keys["attention.head_count_kv"], attends)
        if config["architectures"][0] == "Lfm2BidirectionalModel":
            keys["attention.causal"] = False
        return keys | {"shortconv.l_cache": config.count("conv_L_cache", 3)}
