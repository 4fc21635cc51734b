"""The feed-forward blocks of a mixture of experts, layer by layer: dense ones, routed experts and shared experts."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams, layer_count, per_layer, require_setting
from pyllama.core.layers.experts import (
    SCORINGS,
    Gate,
    Normalize,
    Routing,
    dense_ffn,
    expert_weights,
    mixture,
    read_swiglu,
    router_weight,
    shared_expert,
    shared_expert_weights,
)
from pyllama.core.layers.hybrid import layer_kinds
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.layers.standard import gated_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_windows
from pyllama.core.weights import Layer, Matrix, Values, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring

_DENSE_TENSOR = re.compile(r"blk\.(\d{1,4})\.ffn_(gate|up|down)\..*")
_HF_LAYER = re.compile(r"layers\.(\d{1,4})\..*")
_HF_SCORINGS = {scoring.replace("_", ""): number for number, scoring in SCORINGS.items()}


class MoeNames(NamedTuple):
    """A checkpoint's names within a layer. The defaults are DeepSeek's."""

    dense: str = "mlp"
    router: str = "mlp.gate"
    bias: str = "mlp.gate.e_score_correction_bias"
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one routed expert
    shared: str = "mlp.shared_experts"
    latent_down: str | None = None
    latent_up: str | None = None


@dataclass(frozen=True)
class MoeStyle:
    """What an architecture's files leave unsaid. The first three are defaults, for keys that are missing or 0."""

    scoring: Scoring = "softmax"
    normalize: Normalize = False
    n_shared: int = 0
    activation: ops.Activation | Gate = "silu"
    clamp: Literal["before", "after"] | None = None  # SiLU, if it obeys swiglu_clamp_exp and swiglu_clamp_shexp
    latent_key: str | None = None  # gives the width of a narrower space in which the routed experts work
    hf: MoeNames = MoeNames()  # noqa: RUF009


class MoeLayers:
    """Each layer's feed-forward block, MTP layers included. The lists may be changed until weights are declared.

    Layers have experts from leading_dense_block_count on, or where `is_sparse` says.
    """

    def __init__(
        self,
        metadata: Metadata,
        arch: str,
        hp: Hparams,
        style: MoeStyle,
        is_sparse: Callable[[int], bool] | None = None,
    ) -> None:
        self._hparams, self._names, layers = hp, style.hf, range(hp.n_layer + hp.n_mtp_layers)
        n_dense = metadata.integer(f"{arch}.leading_dense_block_count", 0)
        self.routings = [
            Routing.read(metadata, arch, hp.n_ff, normalize=style.normalize, scoring=style.scoring, layer=layer)
            if (is_sparse(layer) if is_sparse else layer >= n_dense)
            else None
            for layer in layers
        ]
        n_shared = metadata.integer(f"{arch}.expert_shared_count", 0) or style.n_shared
        shared_width = metadata.integer(f"{arch}.expert_shared_feed_forward_length", 0)
        self.shared_widths = [shared_width or n_shared * own.width if own else 0 for own in self.routings]
        self.latent_width = metadata.integer(f"{arch}.{style.latent_key}", 0) if style.latent_key else 0

        def gates(key: str) -> list[ops.Activation | Gate]:
            if not style.clamp:
                return [style.activation for _ in layers]
            return [read_swiglu(metadata, f"{arch}.{key}", layer, after=style.clamp == "after") for layer in layers]

        self.gates = gates("swiglu_clamp_exp")
        self.shared_gates = gates("swiglu_clamp_shexp")  # which dense layers also take

    def weights(self, layer: int) -> Weights:
        hp, hf = self._hparams.of_layer(layer), self._names
        if (routing := self.routings[layer]) is None:
            return gated_ffn_weights(hp, hf.dense)
        weights = expert_weights(routing, self.latent_width or hp.n_embd, hf.router, hf.experts, hf.projections)
        weights["ffn_gate_inp"] = router_weight(routing, hp.n_embd, hf.router)
        weights["exp_probs_b.bias"] = Values((routing.count,), hf=hf.bias, hf_suffix="", optional=True)
        if self.latent_width:
            weights["ffn_latent_down"] = Matrix(self.latent_width, hp.n_embd, hf=hf.latent_down)
            weights["ffn_latent_up"] = Matrix(hp.n_embd, self.latent_width, hf=hf.latent_up)
        return weights | shared_expert_weights(hp.n_embd, self.shared_widths[layer], hf.shared)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if (routing := self.routings[g.layer]) is None:
            return dense_ffn(g, w, x, self.shared_gates[g.layer])
        inner = g.linear(x, w.ffn_latent_down) if self.latent_width else x
        y = mixture(g, w, inner, routing, self.gates[g.layer], g.linear(x, w.ffn_gate_inp))
        return self.with_shared(g, w, x, g.linear(y, w.ffn_latent_up) if self.latent_width else y)

    def with_shared(self, g: GraphBuilder, w: Layer, x: Tensor, routed: Tensor) -> Tensor:
        """The routed experts' result, plus that of any shared expert."""
        return routed + shared_expert(g, w, x, self.shared_gates[g.layer]) if w.get("ffn_up_shexp") else routed


class MoeTransformer(Transformer):
    """A `Transformer` whose feed-forward blocks are `MoeLayers`. A key `expert_layers` may flag those with experts."""

    moe_style: ClassVar[MoeStyle] = MoeStyle()
    head_norms: ClassVar[bool] = False  # an RMS norm on each head of the queries and keys
    routers_decide: ClassVar[bool] = False  # a layer has experts if the file has its router, whatever the keys say
    hf_has_mtp: ClassVar[bool] = False  # a checkpoint may have MTP layers
    drafts: ClassVar[bool] = False  # its MTP layer is a block like the others, and so can draft

    def __init__(self, metadata: Metadata) -> None:
        key, experts_key = f"{self.name}.feed_forward_length", f"{self.name}.expert_feed_forward_length"
        if key not in metadata and experts_key in metadata:  # a model without dense layers needs none
            metadata = Metadata({**metadata, key: metadata[experts_key]})
        super().__init__(metadata)
        self.moe = MoeLayers(metadata, self.name, self.hparams, self.moe_style, self.sparse_layers(metadata))

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool] | None:
        """Which layers have experts, if they are not all that follow the leading dense ones."""
        if (key := f"{self.name}.expert_layers") not in metadata:
            return None
        listed = per_layer(metadata, key, self.hparams.n_layer + self.hparams.n_mtp_layers)
        return lambda layer: bool(listed[layer])

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if not cls.routers_decide:
            return {}
        layers = range(layer_count(metadata, f"{cls.name}.block_count"))
        return {"expert_layers": np.array([f"blk.{layer}.ffn_gate_inp.weight" in tensors for layer in layers])}

    def skips(self, tensor: str) -> bool:
        """Where routers decide, one also overrides any dense block in its layer."""
        dense = _DENSE_TENSOR.fullmatch(tensor) if self.routers_decide else None
        return bool(dense and int(dense[1]) < self.hparams.n_layer) or super().skips(tensor)

    def read_windows(
        self, metadata: Metadata, period: int | None, size: int | None = 0, *, full_first: bool = False
    ) -> list[int]:
        """Each layer's window, or 0. An MTP layer has one only if the file's pattern goes on to say so."""
        n_layer, n_all = self.hparams.n_layer, len(self.moe.routings)
        pattern = metadata.get(f"{self.name}.attention.sliding_window_pattern")
        count = n_all if isinstance(pattern, np.ndarray) and len(pattern) >= n_all else n_layer
        return read_windows(metadata, self.name, count, period, size, full_first=full_first) + [0] * (n_all - count)

    def attention_weights(self, layer: int) -> Weights:
        norms = self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim) if self.head_norms else {}
        return super().attention_weights(layer) | norms

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams) if self.drafts else {}

    def declared_name(self, hf_name: str) -> str | None:
        """Conversion leaves out the MTP layers that cannot draft."""
        name = super().declared_name(hf_name)
        layer = _HF_LAYER.fullmatch(name or "")
        is_mtp = int(layer[1]) >= len(self.moe.routings) if layer else str(name).startswith(("mtp.", "mtp_"))
        return None if is_mtp and self.hf_has_mtp else name

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        """Only the first MTP layer is kept. config.json may count one that a fine-tune dropped."""
        has_one = cls.drafts and any(name.endswith((".eh_proj.weight", "mtp.fc.weight")) for name in names)
        return {"num_nextn_predict_layers": int(has_one)}

    def ffn_weights(self, layer: int) -> Weights:
        return self.moe.weights(layer)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.moe.feed_forward(g, w, x)


def leading_dense_layers(config: Metadata) -> int:
    """From a config.json's mlp_layer_types, or else its count of them."""
    if "mlp_layer_types" not in config:
        return config.integer("first_k_dense_replace", config.integer("num_dense_layers", 0))
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"))
    if "sparse" in kinds[: (count := kinds.count("dense"))]:
        raise UnsupportedError("mlp_layer_types has a dense layer after a sparse one, which is not supported")
    return count


def sparse_layer_keys(config: Metadata, usual: Sequence[bool]) -> dict[str, Any]:
    """For the models whose dense layers may be anywhere: as mlp_layer_types says, or else as is `usual`."""
    if "mlp_layer_types" in config:
        usual = [kind == "sparse" for kind in layer_kinds(config, "mlp_layer_types", ("dense", "sparse"))]
    n_mtp = config.integer("num_nextn_predict_layers", 0)
    return {"expert_layers": np.array([*usual[: config.count("num_hidden_layers")], *[True] * bool(n_mtp)])}


def moe_keys_from_hf(config: Metadata, *, leading_dense: bool = True) -> dict[str, Any]:
    """The keys that `MoeLayers` reads. A setting that config.json and `hf_defaults` both lack gets no key."""

    def named(*names: str) -> str:
        return next((name for name in names if name in config), names[0])

    keys: dict[str, Any] = {
        "expert_count": config.count(named("n_routed_experts", "num_experts", "num_local_experts")),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count(named("moe_intermediate_size", "intermediate_size")),
    }
    if leading_dense and named("mlp_layer_types", "first_k_dense_replace", "num_dense_layers") in config:
        keys["leading_dense_block_count"] = leading_dense_layers(config)
    if (name := named("n_shared_experts", "num_shared_experts")) in config:
        keys["expert_shared_count"] = config.integer(name)
    if (name := named("scoring_func", "score_function", "score_func")) in config:
        require_setting(config, name, *_HF_SCORINGS)
        keys["expert_gating_func"] = _HF_SCORINGS[config[name]]
    if "norm_topk_prob" in config:
        keys["expert_weights_norm"] = config.flag("norm_topk_prob")
    if "routed_scaling_factor" in config:
        keys["expert_weights_scale"] = config.number("routed_scaling_factor")
    if "n_group" in config:
        keys |= {
            "expert_group_count": config.count("n_group"),
            "expert_group_used_count": config.count("topk_group", 1),
        }
    return keys
