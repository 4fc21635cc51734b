"""A feed-forward block that sends each token to a few of many experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from pyllama.core.builder import RowBuilder
from pyllama.core.weights import EXPERT, ExpertStack, Layer, Matrix, Weights, row_part
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import Groups, MixExperts, Scoring

Gate = Callable[[Tensor, Tensor], Tensor]  # from the gate's and the up matrix's results
W = TypeVar("W", Matrix, ExpertStack)

_MAX_EXPERTS = 1 << 16  # that sort_choices takes
SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid"}  # by expert_gating_func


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

    @classmethod
    def read(cls, metadata: Metadata, arch: str, width: int, *, normalize: bool, scoring: Scoring = "softmax") -> Self:
        """The arguments are the defaults, for keys that the file lacks."""
        count = metadata.count(f"{arch}.expert_count", limit=_MAX_EXPERTS)
        used = metadata.count(f"{arch}.expert_used_count")
        groups = Groups()
        if (n_groups := metadata.integer(f"{arch}.expert_group_count", 1)) > 1:
            groups = Groups(n_groups, metadata.count(f"{arch}.expert_group_used_count"), min(2, count // n_groups))
        if count % groups.number or groups.kept > groups.number or used > count // groups.number * groups.kept:
            raise ModelFileError(
                f"{used} of {count} experts cannot be used, in {groups.kept} of {groups.number} groups"
            )
        if (function := metadata.integer(f"{arch}.expert_gating_func", 0)) not in (0, *SCORINGS):
            raise UnsupportedError(f"{arch}.expert_gating_func is {function}, which is not supported")
        return cls(
            count,
            used,
            metadata.integer(f"{arch}.expert_feed_forward_length", 0) or width,
            SCORINGS.get(function, scoring),
            metadata.flag(f"{arch}.expert_weights_norm", normalize),
            metadata.number(f"{arch}.expert_weights_scale", 0.0) or 1.0,
            groups,
        )

    def feed_forward(self, g: RowBuilder, w: Layer, x: Tensor, act: ops.Activation) -> Tensor:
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
    rows = ops.get_rows(x, tokens)
    if fused := w.get("ffn_gate_up_exps"):
        both = g.stacked_linear(rows, fused, experts)
        parts = [ops.columns(both, at, at + both.shape[1] // 2) for at in (0, both.shape[1] // 2)]
    else:
        parts = [g.stacked_linear(rows, one, experts) for one in (w.get("ffn_gate_exps"), w.ffn_up_exps) if one]
    hidden = gate(*parts) if callable(gate) else ops.activate(parts[0], gate, *parts[1:])
    down = w.ffn_down_exps
    if not (scales_last and down.scale):
        return g.stacked_linear(hidden, down, experts), places
    y = g.stacked_linear(hidden, replace(down, scale=None), experts)
    return y * ops.get_rows(down.scale.reshape(-1, 1), experts), places


def mixture(
    g: RowBuilder, w: Layer, x: Tensor, routing: Routing, gate: ops.Activation | Gate, logits: Tensor | None = None
) -> Tensor:
    """`logits` are the router's, if they are not `ffn_gate_inp` of `x`. A bias `exp_probs_b` sways only the choice."""
    logits = logits or g.linear(x, w.ffn_gate_inp)
    scores = expert_ops.softmax(logits) if routing.scoring == "softmax" else ops.activate(logits, "sigmoid")
    bias = w.tensor("exp_probs_b.bias")
    chosen = expert_ops.top_k(scores + bias if bias else scores, routing.used, routing.groups)
    y, places = chosen_experts(g, w, x, chosen, gate, routing.scales_are_trained)
    return expert_ops.mix_experts(y, places, scores, chosen, MixExperts(routing.normalize, routing.scale))


def shared_expert(g: RowBuilder, w: Layer, x: Tensor, act: ops.Activation) -> Tensor:
    """The expert that every token goes to."""
    y = g.gated_ffn(w, x, act, "_shexp") if w.get("ffn_gate_shexp") else g.ffn(w, x, act, "_shexp")
    scaler = w.get("ffn_gate_inp_shexp")
    return y * ops.activate(g.linear(x, scaler), "sigmoid") if scaler else y
