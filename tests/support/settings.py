"""The small checkpoints again, with other settings in config.json. Their logits from transformers are recorded."""

import json
from typing import NamedTuple

import numpy as np

from tests.support import architectures, probes

RECORDING = probes.RECORDED / "settings.npz"
MISSING = object()


class Setting(NamedTuple):
    case: str
    changes: dict  # to the language model's part; None is a null, and MISSING removes the key
    windows: list[int] | None = None  # of the layers, if any has one


_MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
_MINISTRAL = {"architectures": ["MinistralForCausalLM"], "model_type": "ministral", "head_dim": 16}
_SHORT = {"sliding_window": 24}
_USED = _SHORT | {"use_sliding_window": True}
_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
_LAST = {"layer_types": ["full_attention", "sliding_attention"]}

SETTINGS = {
    "llama": Setting("llama", _SHORT),
    "mistral": Setting("llama", _MISTRAL | _SHORT, [24, 24]),
    "mistral-null": Setting("llama", _MISTRAL | {"sliding_window": None}),
    "mistral-unsaid": Setting("llama", _MISTRAL, [4096, 4096]),
    "mistral-typed": Setting("llama", _MISTRAL | _SHORT | _LAST | {"head_dim": 16}, [0, 24]),
    "ministral": Setting("llama", _MINISTRAL | _SHORT | _FIRST, [24, 0]),
    "mixtral": Setting("mixtral", _SHORT, [24, 24]),
    "mixtral-unsaid": Setting("mixtral", dict.fromkeys(("rope_theta", "rms_norm_eps"), MISSING)),
    "mistral3": Setting("mistral3", _SHORT, [24, 24]),
    "mistral3-unsaid": Setting("mistral3", dict.fromkeys(("rope_parameters", "rms_norm_eps"), MISSING)),
    "granite": Setting("granite", _SHORT),
    "qwen2": Setting("qwen2", _USED | {"max_window_layers": 1}, [0, 24]),
    "qwen2-unreached": Setting("qwen2", _USED),
    "qwen2-null": Setting("qwen2", _USED | {"max_window_layers": 0, "sliding_window": None}),
    "qwen3-typed": Setting("qwen3", _USED | _FIRST, [24, 0]),
    "qwen2moe": Setting("qwen2moe", _USED, [24, 0]),
    "qwen3moe": Setting("qwen3moe", _USED | {"max_window_layers": 1}, [24, 24]),
    "qwen2vl": Setting("qwen2vl", _USED | {"max_window_layers": 1}, [0, 24]),
    "qwen3vl": Setting("qwen3vl", _USED | {"max_window_layers": 0}),
    "smollm3": Setting("smollm3", _USED, [0, 0, 0, 24]),
    "smollm3-typed": Setting("smollm3", _USED | {"layer_types": _FIRST["layer_types"] * 2}, [24, 0, 24, 0]),
    "deepseek2-v3-unsaid": Setting("deepseek2-v3", {"routed_scaling_factor": MISSING}),
    "deepseek2-glm-unsaid": Setting("deepseek2-glm", dict.fromkeys(("routed_scaling_factor", "rms_norm_eps"), MISSING)),
    "llama4-plain": Setting(
        "llama4", {"attention_chunk_size": None, "use_qk_norm": False, "attn_temperature_tuning": False}
    ),
    "llama4-listed": Setting("llama4", {"no_rope_layers": [1, 0, 0, 1], "moe_layers": [1, 3]}, [40, 0, 0, 40]),
    "afmoe-unscaled": Setting("afmoe", {"mup_enabled": False, "global_attn_every_n_layers": 2}, [24, 0, 24, 0]),
    "cohere2moe-softmax": Setting(
        "cohere2moe",
        {"expert_selection_fn": "softmax", "norm_topk_prob": False, "rms_norm_eps": 0.1}
        | {"layer_types": MISSING, "prefix_dense_sliding_window_pattern": 2},
        [24, 24, 24],
    ),
    "kolibri1-normalized": Setting("kolibri1", {"norm_topk_prob": True, "rms_norm_eps": MISSING}, [24, 0]),
    "laguna-unsaid": Setting("laguna", dict.fromkeys(("rope_parameters", "mlp_layer_types"), MISSING), [0, 24]),
}


def write(folder, name):
    case, changes, _ = SETTINGS[name]
    architectures.write_checkpoint(folder, case, architectures.recorded(case)[0])
    outer = architectures.CASES[case].config
    inner = {key: value for key, value in (outer.get("text_config", outer) | changes).items() if value is not MISSING}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": inner} if "text_config" in outer else inner))
    return folder


def recorded(name):
    """The last token's logits."""
    with np.load(RECORDING) as arrays:
        return arrays[name]
