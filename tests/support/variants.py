"""Files that our conversion does not write but llama.cpp loads, each made by changing a small model's."""

from dataclasses import dataclass, field

import numpy as np

from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine, probes, tiny

RECORDING = probes.RECORDED / "variants.npz"
EMBEDDINGS = np.random.RandomState(2).standard_normal((30, 64)).astype(np.float32)  # given in place of tokens
TAKE_EMBEDDINGS = ("gemma2", "gemma3", "gemma4")


@dataclass(frozen=True)
class Variant:
    """None removes a key or a tensor. A tensor is given by its shape."""

    case: str
    keys: dict = field(default_factory=dict)  # without the architecture's prefix
    tensors: dict = field(default_factory=dict)


_LONGROPE = {"rope.scaling.type": "longrope", "rope.scaling.attn_factor": 1.2}
_FACTORS = {"rope_factors_long.weight": (8,), "rope_factors_short.weight": (8,)}
_UNSAID = dict.fromkeys(("attention.scale", "attn_logit_softcapping", "final_logit_softcapping"))
_UNREAD = {"blk.3.attn_k.weight": (32, 64), "blk.3.attn_v.weight": (32, 64), "blk.3.attn_k_norm.weight": (16,)}
_APART = {
    f"blk.{layer}.attn_{part}.weight": (rows, 64)
    for layer in (0, 1)
    for part, rows in zip("qkv", (64, 32, 32), strict=True)
}

VARIANTS = {
    "llama-long": Variant("llama", _LONGROPE | {"rope.scaling.original_context_length": 255}, _FACTORS),
    "llama-short": Variant("llama", _LONGROPE | {"rope.scaling.original_context_length": 256}, _FACTORS),
    "llama-oldest": Variant(
        "llama",
        dict.fromkeys(("rope.freq_base", "attention.key_length", "attention.value_length", "vocab_size"))
        | {"rope.scale_linear": 2.0},
    ),
    "qwen2-output-bias": Variant("qwen2", tensors={"output.bias": (tiny.N_VOCAB,)}),
    "gemma2-oldest": Variant("gemma2", _UNSAID | {"attention.sliding_window": None}),
    "gemma3-oldest": Variant("gemma3", _UNSAID | {"rope.freq_base_swa": None}),
    "gemma3-no-window": Variant("gemma3", {"attention.sliding_window": None}),
    "gemma3-yarn": Variant("gemma3-nested", {"attention.scale": None}),
    "gemma3-period": Variant("gemma3", {"attention.sliding_window_pattern": 3}),
    "gemma4-oldest": Variant("gemma4", _UNSAID, _UNREAD | {"blk.0.layer_output_scale.weight": None}),
    "phi3-short": Variant("phi_3-window", {"attention.sliding_window": None}),
    "phi3-apart": Variant("phi_3", tensors=_APART | {f"blk.{layer}.attn_qkv.weight": None for layer in (0, 1)}),
    "smollm3-oldest": Variant("smollm3", {"attention.rope_pattern": None}),
    "glm4-sections": Variant("glm4", {"rope.dimension_sections": np.array([2, 3, 3, 0], np.int32)}),
}
RERANKER = Variant(
    "qwen3",
    {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
    {"cls.output.weight": (2, 64), "output.weight": None},
)


def write(folder, variant):
    shapes, _ = architectures.recorded(variant.case)
    path = architectures.converted(architectures.write_checkpoint(folder / variant.case, variant.case, shapes))
    rng = np.random.RandomState(3)

    def drawn(shape):
        return constant(rng.standard_normal(shape) / 8 if len(shape) == 2 else rng.uniform(1, 4, shape))

    prefix = GgufFile(path).metadata["general.architecture"]
    keys = {f"{prefix}.{key}": value for key, value in variant.keys.items()}
    tensors = {name: shape and drawn(shape) for name, shape in variant.tensors.items()}
    return engine.rewrite(path, folder / "variant.gguf", keys, tensors)


def write_arcee(folder):
    """A checkpoint of the model that docs/adding-a-model.md adds."""

    def drop_gates(tensors):
        for name in [name for name in tensors if "gate_proj" in name]:
            del tensors[name]

    config = {"architectures": ["ArceeForCausalLM"], "model_type": "arcee", "hidden_act": "relu2"}
    return tiny.write_checkpoint(folder, config=config, edit=drop_gates)


def recorded(name):
    with np.load(RECORDING) as arrays:
        return arrays[name]
