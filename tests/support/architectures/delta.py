import zlib

import numpy as np

from tests.support.architectures import Case, usual

_DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-4,  # llama.cpp also adds it to the lengths of queries and keys
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_TEXT = _DELTA | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 64}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4}


def _with_vision(model_class, model_type, without=(), **text):
    inner = usual("", f"{model_type}_text", **_TEXT, **text)
    inner = {key: value for key, value in inner.items() if key not in ("architectures", "rope_theta", *without)}
    outer = {"architectures": [model_class], "model_type": model_type, "tie_word_embeddings": False}
    return outer | {"text_config": inner, "vision_config": _VISION}


def _as_published(tensors):
    """With norms around zero, decays that last a few tokens, and the MTP layer that transformers leaves out."""
    shapes = {
        f"mtp.layers.0.{name.split('layers.1.')[1]}": t.shape for name, t in tensors.items() if "layers.1." in name
    }
    shapes |= {f"mtp.{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in (shapes | {"mtp.fc.weight": (64, 128)}).items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        tensors[name] = (values * (shape[-1] ** -0.5 if len(shape) > 1 else 0.3)).astype(np.float32)
    for name, values in tensors.items():
        if name.endswith("norm.weight") and not name.startswith("mtp.") and "linear_attn" not in name:
            values -= 1
        elif name.endswith("A_log"):
            values[:] = 3 * values - 2


CASES = {
    "qwen35": Case(
        _with_vision("Qwen3_5ForConditionalGeneration", "qwen3_5"),
        _as_published,
        unlike_converter={
            r"blk\.\d\.(attn_qkv|attn_gate|attn_qkv_gate|ssm_alpha|ssm_beta|ssm_beta_alpha)\.weight": (
                "the newer converter joins them in pairs, which build 9222 cannot read"
            )
        },
    ),
    "qwen35moe": Case(
        _with_vision("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", ["intermediate_size"], **_EXPERTS),
        _as_published,
    ),
    "qwen3next": Case(
        usual("Qwen3NextForCausalLM", "qwen3_next", **_DELTA, **_EXPERTS, partial_rotary_factor=0.25),
        _as_published,
        unlike_converter={r"qwen3next\.full_attention_interval": "transformers hides it, so the converter writes 4"},
    ),
}
