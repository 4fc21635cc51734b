"""Small seeded adapters for the tiny checkpoints: LoRA in PEFT's layout, and control vectors in llama.cpp's."""

import json

import numpy as np
from safetensors.numpy import save_file

from pyllama.convert.hf.peft import PeftAdapter, base_architecture
from pyllama.ggml import GgmlType, constant
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from tests.support import tiny

_BLOCK = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_PATTERNS = {"rank_pattern": {"k_proj": 1, "down_proj": 32}, "alpha_pattern": {r"1\.mlp\.(up|down)_proj": 3}}
# The base checkpoint, and what differs in adapter_config.json.
LORAS = {
    "plain": ("llama", {"target_modules": _BLOCK}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "r": 3}),
    "tied-ends": ("llama-tied-biased", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "patterns": ("llama", {"target_modules": _BLOCK, "use_rslora": True} | _PATTERNS),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"], "fan_in_fan_out": True}),
}


def write_peft(folder, name="plain", *, seed=0, config=(), edit=None):
    base, settings = LORAS[name]
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | settings
    shapes = {key: value.shape for key, value in tiny.weights(tiny.CONFIGS[base]).items() if value.ndim == 2}
    rng, tensors = np.random.RandomState(seed), {}
    for key, shape in (shapes | {"lm_head.weight": (tiny.N_VOCAB, 64)}).items():
        module = ("transformer." if base == "gpt2" else "") + key.removesuffix(".weight")
        if (last := module.rpartition(".")[2]) in settings["target_modules"]:
            is_table, rank = last in ("embed_tokens", "wpe"), settings.get("rank_pattern", {}).get(last, settings["r"])
            outputs, inputs = shape[::-1] if is_table or base == "gpt2" else shape
            for letter, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
                part = f"lora_embedding_{letter}" if is_table else f"lora_{letter}.weight"
                tensors[f"base_model.model.{module}.{part}"] = (rng.standard_normal(size) / 10).astype(np.float32)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(settings | dict(config)))
    return folder


def lora_gguf(folder, base, name="plain", type=GgmlType.F32, **changes):
    target = folder / f"{name}-{changes.get('seed', 0)}-{type.name}.gguf"
    PeftAdapter(write_peft(target.with_suffix(""), name, **changes)).convert(
        base_architecture(base), target, type, name
    )
    return target


def directions(layers, seed=0):
    return np.random.RandomState(seed).standard_normal((layers, 64)).astype(np.float32)


def write_control_vector(path, rows, first=1):
    keys = {"general.architecture": "controlvector", "controlvector.model_hint": "llama"}
    tensors = [PlannedTensor.copy_of(constant(row), f"direction.{at}") for at, row in enumerate(rows, first)]
    write_gguf(path, keys | {"controlvector.layer_count": len(rows)}, tensors)
    return path
