"""Kimi Delta Attention (KDA), whose state fades channel by channel, and the hybrids of it and latent attention."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import in_layers, layer_kinds
from pyllama.core.layers.latent import LatentAttention
from pyllama.core.layers.moe import MoeTransformer, moe_keys_from_hf
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights, row_part
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.scan_ops import MAX_UNROLLED, DeltaRule, causal_conv, delta_rule
from pyllama.ggml.types import Shape

_HF_LAYER = re.compile(r"layers\.(\d+)\.")
_INERT = re.compile(r"blk\.\d+\.(attn_(q|k|v|gate|output)|ssm_beta)\.(scale|bias)")
# A config.json's other spellings of settings.
_ALIASES = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


@dataclass(frozen=True)
class KdaStyle:
    """How an architecture lays out its KDA layers. The defaults are Kimi Linear's."""

    decay: tuple[tuple[str, str], ...] = (("ssm_f_a", "f_a_proj"), ("ssm_f_b", "f_b_proj"))  # as for `gate`
    # One matrix, or two of a low rank, each under its name in a file and in a checkpoint.
    gate: tuple[tuple[str, str], ...] = (("ssm_g_a", "g_a_proj"), ("ssm_g_b", "g_b_proj"))
    rate_sign: float = -1.0  # `ssm_a` is this times exp(A_log)
    rate_shape: Shape = (-1,)  # of `ssm_a`
    hf_rate_shape: Shape = (-1,)


@dataclass(frozen=True)
class DeltaAttention:
    """A KDA layer: short convolutions, the delta rule, and a gated norm."""

    heads: DeltaRule
    taps: int  # of the convolutions
    lower_bound: float | None  # if set, the log of a decay is this times a sigmoid, and otherwise a scaled softplus
    style: KdaStyle

    @classmethod
    def read(cls, metadata: Metadata, arch: str, heads: int, style: KdaStyle) -> Self:
        width, key = metadata.count(f"{arch}.kda.head_dim"), f"{arch}.kda.gate_lower_bound"
        is_unset = isinstance(given := metadata.get(key, -math.inf), float) and given == -math.inf
        if (bound := None if is_unset else metadata.number(key)) is not None and bound >= 0:
            raise ModelFileError(f"{key} is {bound}, but must be below 0")
        taps = metadata.count(f"{arch}.ssm.conv_kernel", limit=MAX_UNROLLED)
        return cls(DeltaRule(heads, heads, width, width, grouped=False, by_channel=True), taps, bound, style)

    def states(self) -> dict[str, Shape]:
        convolutions = {f"conv {part}": (self.taps - 1, self.heads.n_keys) for part in "qkv"}
        return convolutions | {"delta": self.heads.state_shape}

    def weights(self, n_embd: int, hf: str) -> Weights:
        (count, width), style, weights = (self.heads.key_heads, self.heads.key_width), self.style, Weights()
        inner = count * width
        for index, part in enumerate("qkv"):
            taps = Values((1, inner, 1, self.taps), hf_shape=(inner, 1, self.taps), from_hf=np.ravel)
            joined = replace(taps, hf=f"{hf}.conv1d", hf_shape=(3 * inner, 1, self.taps), from_hf=row_part(index, 3))
            weights[f"attn_{part}"] = Matrix(inner, n_embd, hf=f"{hf}.{part}_proj", replaced_by="attn_qkv")
            weights[f"ssm_conv1d_{part}.weight"] = replace(taps, hf=f"{hf}.{part}_conv1d", otherwise=joined)
        for matrices in (style.decay, style.gate):
            widths = [n_embd, *[width] * (len(matrices) - 1), inner]
            for at, (name, module) in enumerate(matrices):
                weights[name] = Matrix(widths[at + 1], widths[at], hf=f"{hf}.{module}")

        def by_head(shape: Shape) -> Shape:
            return tuple(count if extent < 0 else extent for extent in shape)

        return weights | {
            "attn_qkv": Matrix(3 * inner, n_embd, optional=True),
            "ssm_beta": Matrix(count, n_embd, hf=f"{hf}.b_proj"),
            "ssm_dt.bias": Values((inner,), hf=f"{hf}.dt_bias", hf_suffix=""),
            "ssm_a": Values(
                by_head(style.rate_shape),
                hf=f"{hf}.A_log",
                hf_suffix="",
                hf_shape=by_head(style.hf_rate_shape),
                from_hf=lambda logs: np.copysign(np.exp(logs), np.float32(style.rate_sign)),
            ),
            "ssm_norm": Vector(width, hf=f"{hf}.o_norm"),
            "attn_output": Matrix(n_embd, inner, hf=f"{hf}.o_proj"),
        }

    def mix(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        inner, qkv = self.heads.n_keys, []
        joined = g.linear(x, w.attn_qkv) if w.get("attn_qkv") else None
        for at, part in enumerate("qkv"):
            y = ops.columns(joined, at * inner, (at + 1) * inner) if joined else g.linear(x, getattr(w, f"attn_{part}"))
            taps = w.values(f"ssm_conv1d_{part}.weight").reshape(inner, -1)
            qkv.append(g.carried(causal_conv(y, taps, None, g.state(f"conv {part}"), g.flow, then="silu")))
        rates = ops.activate(g.linear(x, w.ssm_beta), "sigmoid")
        y = g.carried(delta_rule(qkv, self._log_decays(g, w, x), rates, g.state("delta"), g.flow, self.heads))
        gate = _projected(g, w, x, self.style.gate)
        return g.linear(ops.activate(gate, "sigmoid", g.norm(y, w.ssm_norm).reshape(*gate.shape)), w.attn_output)

    def _log_decays(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        steps = _projected(g, w, x, self.style.decay) + w.values("ssm_dt.bias")
        sign = self.style.rate_sign * (1 if self.lower_bound else -1)
        signs = constant(np.full((self.heads.key_heads, self.heads.key_width), sign, np.float32))
        by_channel = (signs * w.values("ssm_a").reshape(-1, 1)).reshape(-1)
        if self.lower_bound:
            return ops.affine(ops.activate(steps * by_channel, "sigmoid"), self.lower_bound)
        return ops.activate(steps, "softplus") * by_channel


def _projected(g: GraphBuilder, w: Layer, x: Tensor, matrices: Sequence[tuple[str, str]]) -> Tensor:
    for name, _ in matrices:
        x = g.linear(x, getattr(w, name))
    return x


class KdaTransformer(MoeTransformer):
    """A mixture of experts with KDA in the layers that have no key heads, and latent attention in the others."""

    sizes_vary = True
    kda_style: ClassVar[KdaStyle] = KdaStyle()
    hf_renamed: ClassVar[dict[str, str]] = {}  # parts of a checkpoint's names, and what the declarations have for them

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if not self.hparams.n_head:
            raise ModelFileError(f"{self.name}.attention.head_count gives no layer any heads")
        n_rot = self.rope.width if self.rope else metadata.integer(f"{self.name}.rope.dimension_count")
        self.latent = LatentAttention.read(metadata, self.name, self.hparams, n_rot)
        self.kda = DeltaAttention.read(metadata, self.name, self.hparams.n_head, self.kda_style)

    def attends(self, layer: int) -> bool:
        return bool(self.hparams.of_layer(layer).n_head_kv)

    def attention(self, layer: int) -> AttentionConfig | None:
        return self.latent.attention() if self.attends(layer) else None

    def states(self, layer: int) -> dict[str, Shape]:
        return {} if self.attends(layer) else self.kda.states()

    def attention_weights(self, layer: int) -> Weights:
        return self.latent_weights(layer) if self.attends(layer) else self.kda.weights(self.hparams.n_embd, "self_attn")

    def latent_weights(self, layer: int) -> Weights:
        return self.latent.weights(self.hparams.n_embd, "self_attn")

    def is_inert(self, tensor: str) -> bool:
        return bool(_INERT.fullmatch(tensor))

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().self_attention(g, w, x) if self.attends(g.layer) else self.kda.mix(g, w, x)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.latent.attend(g, w, x)

    def declared_name(self, hf_name: str) -> str | None:
        """Layers past the file's last, which are for MTP, are left out."""
        name, hp = super().declared_name(hf_name), self.hparams
        if not name or ((layer := _HF_LAYER.match(name)) and int(layer[1]) >= hp.n_layer + hp.n_mtp_layers):
            return None
        for theirs, ours in {".forget_gate.": ".", **self.hf_renamed}.items():
            name = name.replace(theirs, ours)
        return name

    @classmethod
    def attending_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        """For a config.json without layer_types."""
        raise ModelFileError("the required key layer_types is missing")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        config = Metadata({**config, **{usual: config[other] for other, usual in _ALIASES.items() if other in config}})
        require_setting(config, "attention_bias", False)
        require_setting(config, "moe_layer_freq", 1)
        require_setting(config, "scoring_func", "sigmoid")
        keys = super().keys_from_hf(Metadata({**config, "head_dim": 1})) | moe_keys_from_hf(config)
        n_layer, rank, n_rot = keys["block_count"], config.count("kv_lora_rank"), config.integer("qk_rope_head_dim")
        if "layer_types" in config:
            kinds = layer_kinds(config, "layer_types", ("linear_attention", "full_attention", "indexed_attention"))
            attending = [kind != "linear_attention" for kind in kinds]
        else:
            attending = cls.attending_layers(config, n_layer)
        linear = linear_settings(config)
        if linear.count("num_heads", keys["attention.head_count"]) != keys["attention.head_count"]:
            raise UnsupportedError("the linear layers and the others differ in their heads, which GGUF cannot say")
        if query_rank := config.integer("q_lora_rank", 0):
            keys["attention.q_lora_rank"] = query_rank
        return keys | {
            "attention.head_count_kv": in_layers(1, attending),
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + n_rot,
            "attention.value_length": rank,
            "attention.key_length_mla": config.count("qk_nope_head_dim") + n_rot,
            "attention.value_length_mla": config.count("v_head_dim"),
            "rope.dimension_count": n_rot,
            "ssm.conv_kernel": linear.count("short_conv_kernel_size", 4),
            "kda.head_dim": linear.count("head_dim", 128),
            "expert_gating_func": 2,
        }


def linear_settings(config: Metadata) -> Metadata:
    """A config.json's linear_attn_config, with what transformers saves in its place."""
    if not isinstance(nested := config.get("linear_attn_config", {}), dict):
        raise ModelFileError(f"linear_attn_config must hold settings, but is {nested!r:.60}")
    flat = {"linear_head_dim": "head_dim", "linear_num_heads": "num_heads", "linear_lower_bound": "gate_lower_bound"}
    flat["linear_conv_kernel_dim"] = "short_conv_kernel_size"
    given = {name: config[key] for key, name in flat.items() if key in config} | nested
    return Metadata({name: value for name, value in given.items() if value is not None})
