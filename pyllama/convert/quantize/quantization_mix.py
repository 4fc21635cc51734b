"""Quantization mixes: which tensors get more or fewer bits than a recipe's base type, as llama.cpp chooses."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from pyllama.convert.quantize.recipes import RECIPES, Recipe
from pyllama.ggml import GgmlType as T
from pyllama.ggml import Tensor

# Matrices that are small, or sensitive, or not read by a matmul.
_KEPT = re.compile(
    r"^(position_embd|token_types)\.weight$|(_norm|ffn_gate_inp|attn_rel_b|shortconv\.conv)\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|ple_conv1d|indexer\.[qk]_proj"
    r"|ffn_gate_tid2eid|compressor_ape|engram_gate|ffn_router_|cca_conv_grp|(\.|^output_)hc_\w*(fn|mix|read|write)\."
    r"|^(depth_mem_|cont_|stream_embd)|attn_pass_lora|ffn_exp_embd"
    r"|_(conv|clip|res_query)\.weight|attn_rel_bias|\.loop_|conv2d_spatial|conv_dw"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "value": r"attn_(qkv|kv_b|v)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "mixer": r"attn_output\.weight",
    "up": r"ffn_up",
    "gate": r"ffn_gate",
    "down": r"ffn_down",
    "other": r"",
}
_FOR_NARROW_ROWS = {
    **dict.fromkeys((T.IQ1_S, T.IQ1_M, T.IQ2_XXS, T.IQ2_XS, T.IQ2_S, T.IQ3_XXS, T.IQ3_S, T.IQ4_XS), T.IQ4_NL),
    **dict.fromkeys((T.Q1_0, T.Q2_0, T.TQ1_0, T.TQ2_0, T.Q2_K, T.Q3_K), T.Q4_0),
    T.NVFP4: T.MXFP4,
    T.Q4_K: T.Q5_0,
    T.Q5_K: T.Q5_1,
    T.Q6_K: T.Q8_0,
}
_USELESS_UNGUIDED = (T.IQ1_S, T.IQ1_M, T.IQ2_XXS, T.IQ2_XS, T.IQ2_S, T.IQ3_XXS)


@dataclass(frozen=True)
class TensorPlace:
    """What the rules may know of a tensor: that it is number `index` of `count` in its role, and of its model."""

    role: str
    index: int
    count: int
    grouped: bool  # four or more query heads share each key head
    experts: int
    is_70b: bool
    has_importance: bool
    lean: bool  # see Architecture.lean_recipes

    @property
    def early(self) -> bool:
        return self.index < self.count // 8

    @property
    def late(self) -> bool:
        return self.index >= 7 * self.count // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighths, and every third layer between."""
        return self.early or self.late or (self.index - self.count // 8) % 3 == 2


Rule = tuple[str, T] | tuple[str, T, Callable[[TensorPlace], bool]]  # for these recipes, this type, in these places

_TINIEST, _TINY = "IQ1_S IQ1_M IQ2_XXS IQ2_XS", "IQ2_S IQ2_M"
_LOW = f"{_TINIEST} {_TINY}"
_ALL = " ".join(RECIPES)
_UP_TO_FOUR_BITS = "Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M IQ4_XS IQ4_NL Q4_K_S Q4_K_M"
_NEARLY_THREE_BITS: list[Rule] = [("IQ3_XS", T.IQ3_XXS), ("IQ3_XXS", T.IQ2_S)]
_WIDENING: list[Rule] = [("IQ3_XS", T.IQ3_XXS, lambda at: not at.early and not at.late)]

# The first rule that fits decides.
_RULES: dict[str, list[Rule]] = {
    "output": [(_ALL, T.Q8_0, lambda at: at.lean), ("Q8_0", T.Q8_0), (f"{_LOW} IQ3_XXS", T.Q5_K), (_ALL, T.Q6_K)],
    "embedding": [(_TINIEST, T.Q2_K), (f"{_TINY} IQ3_XXS", T.IQ3_S), ("TQ1_0 TQ2_0 Q2_0", T.Q4_K)],
    "value": [
        (_LOW, T.Q4_K, lambda at: at.grouped or at.experts >= 4),
        (_TINIEST, T.Q2_K),
        (_TINY, T.IQ3_S),
        (_ALL, T.Q8_0, lambda at: at.experts == 8),
        ("Q4_K_M Q5_K_M", T.Q6_K, lambda at: at.favoured),
        ("Q2_K Q3_K_S Q3_K_M IQ3_M Q4_K_S Q4_K_M", T.Q5_K, lambda at: at.is_70b),
        ("Q2_K_S IQ3_XXS IQ3_XS IQ3_S", T.Q5_K, lambda at: at.is_70b and at.grouped),
        ("Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", T.Q4_K, lambda at: at.grouped),
        ("IQ4_XS IQ4_NL", T.Q5_K, lambda at: at.grouped),
        ("IQ3_XXS", T.IQ3_S, lambda at: not at.has_importance),
        ("Q3_K_M", T.Q5_K, lambda at: at.index < 2),
        ("Q4_K_S", T.Q5_K, lambda at: at.index < 4),
        ("Q2_K", T.Q3_K),
        ("IQ3_M Q3_K_M", T.Q4_K),
        ("Q3_K_L", T.Q5_K),
    ],
    "key": [
        (_LOW, T.Q4_K, lambda at: at.experts == 8),
        (_ALL, T.Q8_0, lambda at: at.experts == 8),
        *_NEARLY_THREE_BITS,
    ],
    "query": _NEARLY_THREE_BITS,
    "mixer": [
        *((name, RECIPES[name].base, lambda at: at.lean) for name in ("Q2_K", "IQ3_XXS", "IQ3_M", "Q3_K_M")),
        ("Q3_K_L", T.Q4_K, lambda at: at.lean),
        (f"{_LOW} {_UP_TO_FOUR_BITS}", T.Q5_K, lambda at: at.experts == 8),
        ("Q3_K_L", T.Q5_K, lambda at: at.experts != 8),
        ("IQ1_S IQ1_M", T.IQ2_XXS),
        (f"{_TINY} IQ3_XXS", T.IQ3_S),
        ("Q2_K", T.Q3_K),
        ("IQ3_M Q3_K_M", T.Q4_K),
    ],
    "up": _WIDENING,
    "gate": _WIDENING,
    "down": [
        (_TINIEST, T.Q2_K, lambda at: at.early),
        (_TINY, T.IQ3_S, lambda at: at.early),
        ("Q2_K_S IQ3_M", T.Q4_K, lambda at: at.early),
        ("IQ3_M", T.Q4_K, lambda at: at.experts == 8 and at.favoured),
        ("IQ3_XXS", T.Q4_K, lambda at: at.early and not at.has_importance),
        ("IQ3_XXS", T.Q3_K, lambda at: not at.has_importance),
        ("IQ4_XS IQ4_NL", T.Q5_K, lambda at: at.early and not at.has_importance),
        ("Q4_0", T.Q4_1, lambda at: at.early and at.has_importance),
        ("Q5_0", T.Q5_1, lambda at: at.early and at.has_importance),
        ("Q3_K_M", T.Q5_K, lambda at: at.index < at.count // 16),
        ("Q4_K_M", T.Q6_K, lambda at: at.lean and at.index < at.count // 16),
        ("Q4_K_M", T.Q5_K, lambda at: at.lean and at.favoured),
        ("Q3_K_M", T.Q3_K, lambda at: at.lean and not at.favoured),
        ("Q3_K_L Q4_K_S", T.Q4_K, lambda at: at.lean),
        ("Q4_K_S", T.Q5_K, lambda at: at.early),
        ("Q4_K_M Q5_K_M", T.Q6_K, lambda at: at.favoured),
        ("Q2_K", T.Q3_K),
        ("Q3_K_M", T.Q4_K),
        ("Q3_K_L", T.Q5_K),
    ],
    "other": [],
}


def role_of(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def may_quantize(tensor: Tensor) -> bool:
    return tensor.size > tensor.shape[-1] and tensor.name.endswith("weight") and not _KEPT.search(tensor.name)


def mixed_type(recipe: Recipe, tensor: Tensor, place: TensorPlace) -> T:
    if recipe.base == T.MXFP4:
        is_stack = tensor.size > tensor.shape[-1] * tensor.shape[-2]
        return T.MXFP4 if is_stack and "attn_output_a" not in tensor.name else T.Q8_0
    if place.role == "output" and tensor.shape[-1] % recipe.base.block_size:
        return T.Q8_0
    for rule in _RULES[place.role]:
        if recipe.name in rule[0].split() and (len(rule) == 2 or rule[2](place)):
            return rule[1]
    return recipe.base


def fitted(type: T, columns: int) -> T:
    """`type`, or else the nearest one whose blocks divide the rows."""
    options = (type, _FOR_NARROW_ROWS.get(type, type), T.F16)
    return next(option for option in options if columns % option.block_size == 0)


def uses_importance(type: T) -> bool:
    from pyllama.backends.cpu.kernels.encoding.rules import rule_for  # slow to import

    return type.block_size > 1 and rule_for(type, has_importance=True) is None


def needs_importance(recipe: Recipe, name: str, type: T) -> bool:
    if role_of(name) in ("output", "embedding"):
        return False
    return type in _USELESS_UNGUIDED or (type == T.Q2_K and recipe.name == "Q2_K_S")
