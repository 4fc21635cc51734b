"""A feed-forward block that sends each token to a few of many experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np

from pyllama.core.builder import RowBuilder
from pyllama.core.hparams import per_layer
from pyllama.core.weights import EXPERT, ExpertStack, Layer, Matrix, Weights, row_part
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import Groups, MixExperts, Scoring

Gate = Callable[[Tensor, Tensor], Tensor]  # from the gate's and the up matrix's results
W = TypeVar("W", Matrix, ExpertStack)

OAI_SHARPNESS, OAI_LIMIT = 1.702, 7.0
_MIN_CAP = 1e-6  # its inverse is a factor
_MAX_EXPERTS = 1 << 16  # that sort_choices takes
SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid", 4: "sqrt_softplus"}  # by expert_gating_func
_SOFTMAX_OF_CHOSEN = 3  # another such value, which equals a softmax of all that is normalized
Normalize = bool | Literal["always"]  # the latter whatever expert_weights_norm says


@dataclass(frozen=True)
class ClampedSwiglu:
    """SwiGLU with `up` held within `limit`, and the gate below it: before SiLU or, if `after`, after it."""

    limit: float
    after: bool = False

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        up = ops.affine(up, 1, low=-self.limit, high=self.limit)
        if self.after:
            return ops.affine(ops.activate(gate, "silu"), 1, high=self.limit) * up
        return ops.activate(ops.affine(gate, 1, high=self.limit), "silu", up)


@dataclass(frozen=True)
class Situ:
    """SiTU: SwiGLU with a soft cap on each linear factor. An `up_cap` of 0 is none."""

    gate_cap: float
    up_cap: float

    @classmethod
    def read(cls, metadata: Metadata, arch: str) -> Self:
        gate_cap = metadata.number(f"{arch}.activation.situ_beta")
        up_cap = max(metadata.number(f"{arch}.activation.situ_linear_beta"), 0.0)
        if min(gate_cap, up_cap or 1.0) < _MIN_CAP:
            raise ModelFileError(f"SiTU cannot have the caps {gate_cap} and {up_cap}")
        return cls(gate_cap, up_cap)

    def gate(self, g: RowBuilder) -> Gate:
        return lambda gate, up: (
            ops.activate(gate, "sigmoid", g.soft_cap(gate, self.gate_cap)) * g.soft_cap(up, self.up_cap)
        )


def oai_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's gate, `gate * sigmoid(1.702 * gate) * (up + 1)` with the gate at most 7, and `up` within 7."""
    up = ops.affine(up, *(term / OAI_SHARPNESS for term in (1, 1, 1 - OAI_LIMIT, 1 + OAI_LIMIT)))
    return ops.activate(ops.affine(gate, OAI_SHARPNESS, high=OAI_LIMIT * OAI_SHARPNESS), "silu", up)


def read_swiglu(metadata: Metadata, key: str, layer: int, *, after: bool = False) -> ops.Activation | Gate:
    """A layer's SwiGLU, from a key with one limit or with one for each layer. 0, or no key, is no limit."""
    if isinstance(limits := metadata.get(key), np.ndarray):
        if layer >= len(limits):
            raise ModelFileError(f"the key {key} must have a limit for each layer, but has {len(limits)}")
        metadata = Metadata({key: limits[layer]})
    return ClampedSwiglu(limit, after) if (limit := metadata.number(key, 0.0)) > 1e-6 else "silu"


def _of_layer(metadata: Metadata, key: str, layer: int | None) -> Metadata:
    """The key alone, as one number. Without a `layer`, all that have experts must have the same."""
    if not isinstance(values := metadata.get(key), np.ndarray):
        return metadata
    if layer is not None:
        return Metadata({key: per_layer(metadata, key, layer + 1)[layer]})
    if len(distinct := set(per_layer(metadata, key, max(len(values), 1))) - {0}) > 1:
        raise UnsupportedError(f"{key} differs between layers, which this architecture does not support")
    return Metadata({key: max(distinct, default=0)})


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts (MoE) chooses and weighs its experts."""

    count: int
    used: int  # by each token
    width: int  # of one expert's hidden layer
    scoring: Scoring
    normalize: bool  # the chosen scores are divided by their sum
    scale: float
    groups: Groups
    scales_are_trained: bool = False  # `ffn_down_exps.scale` is part of the model, so it multiplies adapters too
    biases_logits: bool = False  # `exp_probs_b` is added to the router's logits, and not to the scores

    @classmethod
    def read(
        cls,
        metadata: Metadata,
        arch: str,
        width: int,
        *,
        normalize: Normalize,
        scoring: Scoring = "softmax",
        layer: int | None = None,
    ) -> Self:
        """The arguments are the defaults, for keys that the file lacks. With a `layer`, sizes may differ by layer."""
        used_key, width_key = f"{arch}.expert_used_count", f"{arch}.expert_feed_forward_length"
        count = metadata.count(f"{arch}.expert_count", limit=_MAX_EXPERTS)
        used = _of_layer(metadata, used_key, layer).count(used_key)
        groups = Groups()
        if (n_groups := metadata.integer(f"{arch}.expert_group_count", 1)) > 1:
            groups = Groups(n_groups, metadata.count(f"{arch}.expert_group_used_count"), min(2, count // n_groups))
        if count % groups.number or groups.kept > groups.number or used > count // groups.number * groups.kept:
            raise ModelFileError(
                f"{used} of {count} experts cannot be used, in {groups.kept} of {groups.number} groups"
            )
        if (function := metadata.integer(f"{arch}.expert_gating_func", 0)) not in (0, _SOFTMAX_OF_CHOSEN, *SCORINGS):
            raise UnsupportedError(f"{arch}.expert_gating_func is {function}, which is not supported")
        if function == _SOFTMAX_OF_CHOSEN:
            scoring, normalize = "softmax", "always"
        return cls(
            count,
            used,
            _of_layer(metadata, width_key, layer).integer(width_key, 0) or width,
            SCORINGS.get(function, scoring),
            normalize == "always" or metadata.flag(f"{arch}.expert_weights_norm", bool(normalize)),
            metadata.number(f"{arch}.expert_weights_scale", 0.0) or 1.0,
            groups,
            biases_logits=function == _SOFTMAX_OF_CHOSEN,
        )

    def feed_forward(self, g: RowBuilder, w: Layer, x: Tensor, act: ops.Activation | Gate) -> Tensor:
        """The chosen experts, and any shared one."""
        y = mixture(g, w, x, self, act)
        return y + shared_expert(g, w, x, act) if w.get("ffn_up_shexp") else y


def _halves(weight: W, hf: str, hf_suffix: str = ".weight") -> list[W]:
    """The gate and the up matrix, where a checkpoint has one above the other."""
    shape = (*([weight.count] if isinstance(weight, ExpertStack) else []), 2 * weight.rows, weight.columns)
    return [replace(weight, hf=hf, hf_suffix=hf_suffix, hf_shape=shape, from_hf=row_part(i, 2)) for i in (0, 1)]


def router_weight(routing: Routing, n_embd: int, hf: str) -> Matrix:
    return Matrix(routing.count, n_embd, hf=hf, keep_f32=True)


def expert_weights(
    routing: Routing,
    n_embd: int,
    router: str,
    experts: str,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Weights:
    """A checkpoint has a module for each expert under `experts`, or else the stacks gate_up_proj and down_proj."""
    wide, narrow = ExpertStack(routing.count, routing.width, n_embd), ExpertStack(routing.count, n_embd, routing.width)
    gate, up, down = (f"{experts}.{EXPERT}.{name}" for name in names)
    halves = _halves(wide, f"{experts}.gate_up_proj", "")
    return {
        "ffn_gate_inp": router_weight(routing, n_embd, router),
        "ffn_gate_exps": replace(wide, hf=gate, otherwise=halves[0], replaced_by="ffn_gate_up_exps"),
        "ffn_up_exps": replace(wide, hf=up, otherwise=halves[1], replaced_by="ffn_gate_up_exps"),
        "ffn_gate_up_exps": ExpertStack(routing.count, 2 * routing.width, n_embd, optional=True),
        "ffn_down_exps": replace(narrow, hf=down, otherwise=replace(narrow, hf=f"{experts}.down_proj", hf_suffix="")),
    }


def joined_expert_weights(routing: Routing, n_embd: int, hf: str) -> Weights:
    """Under Granite's names: `input_linear` is a stack with each gate above its up matrix."""
    weights = expert_weights(routing, n_embd, f"{hf}.router.layer", f"{hf}.experts")
    gate, up = _halves(ExpertStack(routing.count, routing.width, n_embd), f"{hf}.input_linear")
    down = ExpertStack(routing.count, n_embd, routing.width, hf=f"{hf}.output_linear")
    router = router_weight(routing, n_embd, f"{hf}.router")
    own: Weights = {"ffn_gate_inp": router, "ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    return weights | {
        name: replace(weight, otherwise=weights[name], replaced_by=weights[name].replaced_by)
        for name, weight in own.items()
    }


def joined_ffn_weights(n_embd: int, width: int, hf: str, suffix: str = "") -> Weights:
    """One gated block, under the same names. A shared expert has the suffix `_shexp`."""
    gate, up = _halves(Matrix(width, n_embd), f"{hf}.input_linear")
    down = Matrix(n_embd, width, hf=f"{hf}.output_linear")
    return {f"ffn_gate{suffix}": gate, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def ungated_expert_weights(routing: Routing, columns: int, experts: str) -> Weights:
    """Without the router, whose input may be wider than the experts' `columns`."""
    weights = Weights()
    for name, shape in {"up": (routing.width, columns), "down": (columns, routing.width)}.items():
        stack = ExpertStack(routing.count, *shape, hf=f"{experts}.{name}_proj", hf_suffix="")
        each = f"{experts}.{EXPERT}.{name}_proj"
        weights[f"ffn_{name}_exps"] = ExpertStack(routing.count, *shape, hf=each, otherwise=stack)
    return weights


def shared_expert_weights(n_embd: int, width: int, hf: str, *, gated: bool = True, scaler: str = "") -> Weights:
    """None if `width` is 0. `scaler` names a matrix of one row, whose sigmoid multiplies the result."""
    weights: Weights = {
        "ffn_up_shexp": Matrix(width, n_embd, hf=f"{hf}.up_proj"),
        "ffn_down_shexp": Matrix(n_embd, width, hf=f"{hf}.down_proj"),
    }
    if gated:
        weights["ffn_gate_shexp"] = Matrix(width, n_embd, hf=f"{hf}.gate_proj")
    if scaler:
        weights["ffn_gate_inp_shexp"] = Matrix(1, n_embd, hf=scaler, keep_f32=True)
    return weights if width else {}


def chosen_experts(
    g: RowBuilder, w: Layer, x: Tensor, chosen: Tensor, gate: ops.Activation | Gate, scales_last: bool = False
) -> tuple[Tensor, Tensor]:
    """A row for each choice of each token, and where each choice's row is. Experts need not have a gate."""
    experts, tokens, places = expert_ops.sort_choices(chosen)
    return expert_ffn(g, w, ops.get_rows(x, tokens), experts, gate, scales_last), places


def expert_ffn(
    g: RowBuilder,
    w: Layer,
    rows: Tensor,
    experts: Tensor,
    gate: ops.Activation | Gate,
    scales_last: bool = False,
    suffix: str = "_exps",
) -> Tensor:
    """Each row through its own expert."""
    if fused := w.get(f"ffn_gate_up{suffix}"):
        both = g.stacked_linear(rows, fused, experts)
        parts = [ops.columns(both, at, at + both.shape[1] // 2) for at in (0, both.shape[1] // 2)]
    else:
        stacks = w.get(f"ffn_gate{suffix}"), getattr(w, f"ffn_up{suffix}")
        parts = [g.stacked_linear(rows, one, experts) for one in stacks if one]
    hidden = gate(*parts) if callable(gate) else ops.activate(parts[0], gate, *parts[1:])
    down = getattr(w, f"ffn_down{suffix}")
    if not (scales_last and down.scale):
        return g.stacked_linear(hidden, down, experts)
    y = g.stacked_linear(hidden, replace(down, scale=None), experts)
    return y * ops.get_rows(down.scale.reshape(-1, 1), experts)


def expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    return expert_ops.softmax(logits) if routing.scoring == "softmax" else ops.activate(logits, routing.scoring)


def route(w: Layer, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Every expert's score, and those that each token chooses. A bias `exp_probs_b` sways only the choice."""
    scores, bias = expert_scores(logits, routing), w.tensor("exp_probs_b.bias") or w.tensor("exp_probs_b")
    ranked = logits if routing.biases_logits else scores
    return scores, expert_ops.top_k(ranked + bias if bias else ranked, routing.used, routing.groups)


def mix_chosen(
    g: RowBuilder, w: Layer, x: Tensor, routing: Routing, gate: ops.Activation | Gate, choice: tuple[Tensor, Tensor]
) -> Tensor:
    """The weighted sum of the experts of a `choice`, which is as `route` gives it."""
    y, places = chosen_experts(g, w, x, choice[1], gate, routing.scales_are_trained)
    return expert_ops.mix_experts(y, places, *choice, MixExperts(routing.normalize, routing.scale))


def mixture(
    g: RowBuilder, w: Layer, x: Tensor, routing: Routing, gate: ops.Activation | Gate, logits: Tensor | None = None
) -> Tensor:
    """Route each token, and mix its experts. `logits` are the router's, if they are not `ffn_gate_inp` of `x`."""
    return mix_chosen(g, w, x, routing, gate, route(w, logits or g.linear(x, w.ffn_gate_inp), routing))


def dense_ffn(g: RowBuilder, w: Layer, x: Tensor, gate: ops.Activation | Gate, suffix: str = "") -> Tensor:
    """A block without routing, which is gated if the layer has the matrix for that."""
    if not callable(gate):
        return g.gated_ffn(w, x, gate, suffix) if w.get(f"ffn_gate{suffix}") else g.ffn(w, x, gate, suffix)
    hidden = gate(*(g.linear(x, getattr(w, f"ffn_{name}{suffix}")) for name in ("gate", "up")))
    return g.linear(hidden, getattr(w, f"ffn_down{suffix}"))


def shared_expert(g: RowBuilder, w: Layer, x: Tensor, gate: ops.Activation | Gate) -> Tensor:
    """The expert that every token goes to."""
    y, scaler = dense_ffn(g, w, x, gate, "_shexp"), w.get("ffn_gate_inp_shexp")
    return y * ops.activate(g.linear(x, scaler), "sigmoid") if scaler else y
