"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import OAI_LIMIT, OAI_SHARPNESS, Routing, mixture, oai_swiglu, router_weight
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_windows, window_keys_from_hf
from pyllama.core.positions.rope import RopeConfig, read_base
from pyllama.core.weights import ExpertStack, Layer, Values, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _stack(name: str, shape: tuple[int, int, int], hf: str, own: slice) -> Weights:
    """A checkpoint has the rows in MXFP4 blocks, or as the columns of floats. Those of gate and up take turns."""
    (count, rows, columns), hf_rows = shape, shape[1] * own.step
    floats = ExpertStack(*shape, hf=hf, hf_suffix="", hf_shape=(count, columns, hf_rows), from_hf=lambda w: w.T[own])
    blocks = replace(floats, hf=f"{hf}_blocks", hf_shape=(count, hf_rows, columns), from_hf=lambda w: w[own])
    bias = Values((count, rows), hf=hf, hf_suffix="_bias", hf_shape=(count, hf_rows), from_hf=lambda b: b[:, own])
    return {name: replace(floats, otherwise=blocks), f"{name}.bias": bias}


class GptOss(Transformer):
    name = "gpt-oss"
    hf_classes = ("GptOssForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_scaling": _YARN,
        "sliding_window": 128,
    }
    rope_style = "halves"
    ffn_norm = "post_attention_norm"
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        # The model was trained with YaRN's ramp unrounded, which older files do not record.
        super().__init__(Metadata({f"{self.name}.rope.scaling.yarn_truncate": False, **metadata}))
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=True)
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, period=2, size=None)
        key = f"{self.name}.rope.freq_base_swa"
        self._window_base = read_base(metadata, key, 0.0) if key in metadata else None

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return replace(rope, base=self._window_base) if self._window_base and self.windows[layer] else rope

    def attention_weights(self, layer: int) -> Weights:
        sinks = Vector(self.hparams.n_head, hf="self_attn.sinks", hf_suffix="")
        return super().attention_weights(layer) | {"attn_sinks": sinks}

    def ffn_weights(self, layer: int) -> Weights:
        hp, count, width = self.hparams, self.routing.count, self.routing.width
        return {
            "ffn_gate_inp": replace(router_weight(self.routing, hp.n_embd, "mlp.router"), bias=True),
            **_stack("ffn_gate_exps", (count, width, hp.n_embd), "mlp.experts.gate_up_proj", slice(0, None, 2)),
            **_stack("ffn_up_exps", (count, width, hp.n_embd), "mlp.experts.gate_up_proj", slice(1, None, 2)),
            **_stack("ffn_down_exps", (count, hp.n_embd, width), "mlp.experts.down_proj", slice(0, None, 1)),
        }

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return mixture(g, w, x, self.routing, oai_swiglu)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "swiglu_alpha", OAI_SHARPNESS)
        require_setting(config, "swiglu_limit", OAI_LIMIT)
        keys = standard_keys_from_hf(config) | window_keys_from_hf(config, period=2)
        if keys.get("rope.scaling.type") == "yarn":
            keys.setdefault("rope.scaling.yarn_truncate", True)
        return keys | {
            "expert_count": config.count("num_local_experts"),
            "expert_used_count": config.count("num_experts_per_tok", config.count("experts_per_token", 4)),
            "expert_feed_forward_length": keys["feed_forward_length"],
        }
