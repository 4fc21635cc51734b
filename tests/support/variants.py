"""Files that our conversion does not write but llama.cpp loads, each made by changing a small model's."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import load_file, save_file

from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine, probes, tiny, tiny_encoders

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
    "gemma3-partial": Variant("gemma3", {"rope.dimension_count_swa": 8, "attention.scale": None}),
    "nemotron-puzzle": Variant(
        "nemotron_h_moe",
        {"expert_used_count": np.array([0, 2, 0, 3], np.int32)}
        | {"expert_feed_forward_length": np.array([0, 32, 0, 64], np.int32)},
        {"blk.3.ffn_gate_inp.weight": (4, 64), "blk.3.exp_probs_b.bias": (4,)}
        | {"blk.3.ffn_up_exps.weight": (4, 64, 32), "blk.3.ffn_down_exps.weight": (4, 32, 64)},
    ),
    "qwen35-order": Variant("qwen35", {"rope.section_order": "zyxt"}),
}
RERANKER = Variant(
    "qwen3",
    {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
    {"cls.output.weight": (2, 64), "output.weight": None},
)


def write(folder, variant):
    path = architectures.gguf(folder, variant.case)
    rng = np.random.RandomState(3)

    def drawn(shape):
        return constant(rng.standard_normal(shape) / 8 if len(shape) > 1 else rng.uniform(1, 4, shape))

    prefix = GgufFile(path).metadata["general.architecture"]
    keys = {f"{prefix}.{key}": value for key, value in variant.keys.items()}
    tensors = {name: shape and drawn(shape) for name, shape in variant.tensors.items()}
    return engine.rewrite(path, folder / "variant.gguf", keys, tensors)


CLASSIFIERS = {
    "mean": {"bert.classifier.pooling_type": 1},
    "gelu": {"bert.classifier.activation": "gelu"},
    "silu": {"bert.classifier.activation": "silu"},
}
CLASSIFIED = [2, 9, 7, 11, 8, 3]


def write_classifier(folder, keys):
    return engine.rewrite(tiny_encoders.gguf(folder, "bert-classes"), folder / "classifier.gguf", keys)


SCALED = ("llama", "qwen3moe", "qwen35", "qwen35moe", "nemotron_h_moe", "gpt-oss")
# llama.cpp takes none for the MTP layer, which is the fourth.
_HAS_A_SCALE = re.compile(
    r"blk\.[0-2]\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta))\.weight"
)


def write_scaled(folder, case):
    """The case's own function, from a file that keeps factors apart from its matrices as NVFP4 files do."""
    path, rng, changed = write(folder, Variant(case)), np.random.RandomState(4), {}
    for name, tensor in GgufFile(path).tensors.items():
        if _HAS_A_SCALE.fullmatch(name):
            scales = rng.uniform(0.01, 0.1, tensor.shape[:-2] or 1).astype(np.float32)
            changed[name] = constant((tensor.numpy().T / scales).T.copy())
            changed[name.replace("weight", "scale")] = constant(scales)
            changed[name.replace("weight", "input_scale")] = constant(scales * 3)
    return engine.rewrite(path, folder / "scaled.gguf", tensors=changed)


def write_reranker(folder, tied=False):
    """A `qwen3` checkpoint whose tokenizer has "yes" and "no", as tokens 271 and 272."""
    architectures.write_checkpoint(folder, "qwen3", architectures.recorded("qwen3")[0])
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer["model"]["vocab"] |= {"yes": 271, "no": 272}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(architectures.CASES["qwen3"].config | {"tie_word_embeddings": tied}))
    if tied:
        tensors = load_file(folder / "model.safetensors")
        tensors.pop("lm_head.weight", None)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


_RWKV7_NAMES = {"layers.0.pre_norm": "pre_ln", "model.norm": "model.ln_out", "lm_head": "head", "layers": "blocks"}
_RWKV7_NAMES |= {"attn_norm": "ln1", "ffn_norm": "ln2", "g_norm": "ln_x", "attn": "attention", "ffn": "feed_forward"}
_RWKV7_NAMES |= {f"{name[0]}_proj": name for name in ("receptance", "key", "value", "output")}
_RWKV7_NAMES |= {"_lora.lora.0.weight": "1", "_lora.lora.2.weight": "2", "_lora.lora.2.bias": "0"}


def write_authors_rwkv7(folder):
    """The `rwkv7` case, in the layout of the model's authors."""
    architectures.write_checkpoint(folder, "rwkv7", architectures.recorded("rwkv7")[0])
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if "_lora" in name and values.ndim == 2:
            values = values.T.copy()
        elif name.endswith(("2.bias", "k_k", "k_a", "x_k")):
            values = values.reshape(1, 1, -1)
        for old, new in _RWKV7_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = values
    tensors |= {f"model.blocks.0.attention.v{at}": tensors[f"model.blocks.1.attention.v{at}"].copy() for at in "012"}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": ["Rwkv7ForCausalLM"], "vocab_size": 277, "hidden_size": 128, "num_hidden_layers": 3}
    config |= {"intermediate_size": 96, "head_size": 64, "layer_norm_epsilon": 1e-2, "tie_word_embeddings": False}
    config |= {"lora_rank_decay": 12, "lora_rank_iclr": None, "lora_rank_value_residual_mix": 8, "lora_rank_gate": 20}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_helium(folder):
    """A checkpoint of the model that docs/adding-a-model.md adds."""
    sizes = tiny.CONFIGS["llama"]
    config = {"architectures": ["HeliumForCausalLM"], "model_type": "helium", "pad_token_id": 0}
    return tiny.write_checkpoint(
        folder, config=config | {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"]}
    )


def write_arcee(folder, model_class="ArceeForCausalLM"):
    """A checkpoint of the model that released_arcee.py adds."""

    def drop_gates(tensors):
        for name in [name for name in tensors if "gate_proj" in name]:
            del tensors[name]

    config = {"architectures": [model_class], "model_type": "arcee", "hidden_act": "relu2"}
    return tiny.write_checkpoint(folder, config=config, edit=drop_gates)


def recorded(name):
    with np.load(RECORDING) as arrays:
        return arrays[name]
