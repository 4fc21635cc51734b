"""A feed-forward block that sends each token to a few of many experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from pyllama.core.weights import Experts, Layer, Matrix, Parameter, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, expert_ops, ops
from pyllama.ggml.expert_ops import Groups, MixExperts
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Floats

if TYPE_CHECKING:
    from pyllama.core.builder import RowBuilder

Scoring = Literal["softmax", "sigmoid"]
Gate = Callable[[Tensor, Tensor], Tensor]  # from the gate's and the up matrix's results

SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid"}  # by expert_gating_func


@dataclass(frozen=True)
class Routing:
    count: int
    used: int  # by each token
    width: int  # of one expert's hidden layer
    scoring: Scoring
    normalize: bool  # the chosen scores are divided by their sum
    scale: float
    groups: Groups

    @classmethod
    def read(cls, metadata: Metadata, arch: str, width: int, *, normalize: bool, scoring: Scoring = "softmax") -> Self:
        """The arguments are the defaults, for keys that the file lacks."""
        count, used = metadata.count(f"{arch}.expert_count"), metadata.count(f"{arch}.expert_used_count")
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


def _half(rows: Floats, which: int) -> Floats:
    return rows[len(rows) // 2 :] if which else rows[: len(rows) // 2]


def expert_weights(
    routing: Routing,
    n_embd: int,
    router: str,
    experts: str,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Weights:
    """A checkpoint has a module for each expert under `experts`, or else the stacks gate_up_proj and down_proj."""
    wide, narrow = Experts(routing.count, routing.width, n_embd), Experts(routing.count, n_embd, routing.width)
    gate, up, down = (f"{experts}.{{expert}}.{name}" for name in names)
    both: dict[str, Any] = {"hf": f"{experts}.gate_up_proj", "hf_suffix": ""}
    both["hf_shape"] = (routing.count, 2 * routing.width, n_embd)
    halves = [replace(wide, from_hf=partial(_half, which=which), **both) for which in range(2)]
    return {
        "ffn_gate_inp": Matrix(routing.count, n_embd, hf=router, keep_f32=True),
        "ffn_gate_exps": replace(wide, hf=gate, otherwise=halves[0], replaced_by="ffn_gate_up_exps"),
        "ffn_up_exps": replace(wide, hf=up, otherwise=halves[1], replaced_by="ffn_gate_up_exps"),
        "ffn_gate_up_exps": Experts(routing.count, 2 * routing.width, n_embd, optional=True),
        "ffn_down_exps": replace(narrow, hf=down, otherwise=replace(narrow, hf=f"{experts}.down_proj", hf_suffix="")),
    }


def _by_expert(x: Tensor, parameter: Parameter, experts: Tensor) -> Tensor:
    y = expert_ops.expert_matmul(x, parameter.weight, experts)
    return y + ops.get_rows(parameter.bias, experts) if parameter.bias else y


def mixture(
    g: RowBuilder, w: Layer, x: Tensor, routing: Routing, gate: ops.Activation | Gate, logits: Tensor | None = None
) -> Tensor:
    """`logits` are the router's, if they are not `ffn_gate_inp` of `x`. A bias `exp_probs_b` sways only the choice."""
    logits = logits or g.linear(x, w.ffn_gate_inp)
    scores = expert_ops.softmax(logits) if routing.scoring == "softmax" else ops.activate(logits, "sigmoid")
    bias = w.tensor("exp_probs_b.bias")
    chosen = expert_ops.top_k(scores + bias if bias else scores, routing.used, routing.groups)
    experts, tokens, places = expert_ops.sort_choices(chosen)
    rows = ops.get_rows(x, tokens)
    if fused := w.get("ffn_gate_up_exps"):
        both = _by_expert(rows, fused, experts)
        gates, ups = ops.columns(both, 0, routing.width), ops.columns(both, routing.width, 2 * routing.width)
    else:
        gates, ups = _by_expert(rows, w.ffn_gate_exps, experts), _by_expert(rows, w.ffn_up_exps, experts)
    hidden = gate(gates, ups) if callable(gate) else ops.activate(gates, gate, ups)
    y = _by_expert(hidden, w.ffn_down_exps, experts)
    return expert_ops.mix_experts(y, places, scores, chosen, MixExperts(routing.normalize, routing.scale))
