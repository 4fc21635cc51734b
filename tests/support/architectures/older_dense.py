"""The dense models of 2023 to 2025 that are near Llama."""

import numpy as np

from tests.support.architectures import LLAMA3, Case, FileCase, usual, without

_LAYER_NORMS = {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_VQ = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "embed_dim": 8, "latent_channels": 8}
_VQ |= {"num_embeddings": 8, "resolution": 8}


def _positive_divisors(tensors):
    tensors["rope_freqs.weight"] = np.abs(tensors["rope_freqs.weight"]) + 0.5


_CHAMELEON = usual("ChameleonForConditionalGeneration", "chameleon", vq_config=_VQ, vocabulary_map={"<image>": 1})
_MASKS = "It masks 8,192 tokens of images, whatever the vocabulary"

CASES = {
    "arcee": Case(usual("ArceeForCausalLM", "arcee", hidden_act="relu2", rope_scaling=_YARN)),
    "chameleon": Case(
        _CHAMELEON | {"num_key_value_heads": 4},
        unlike_converter={r"blk.*attn_[qk]_norm.*": "It gives every head the norm of the first"},
        llama_cpp_aborts=_MASKS,
    ),
    "chameleon-30b": Case(
        _CHAMELEON | {"swin_norm": True}, converter_fails="It cannot share key heads", llama_cpp_aborts=_MASKS
    ),
    "chatglm": Case(
        usual("GlmForCausalLM", "glm", head_dim=16, partial_rotary_factor=0.5, attention_bias=True),
        unlike_converter={
            r"chatglm\.(context_length|rope\.freq_base|.*epsilon)": "It reads only ChatGLM's own names for these"
        },
    ),
    "deci": FileCase(
        "deci",
        {
            "block_count": 5,
            "attention.head_count": np.int32([4, 4, 0, 0, 4]),
            "attention.head_count_kv": np.int32([2, 0, 0, 0, 4]),
            "feed_forward_length": np.int32([96, 64, 96, 0, 96]),
        },
        optional=r"(output|rope_freqs)\.weight|blk\.0\..*(_[qkv]|output|up|gate|down)\.bias",
        edit=_positive_divisors,
    ),
    "exaone": Case(
        without(usual("ExaoneForCausalLM", "exaone", rope_scaling=LLAMA3), "num_hidden_layers", "rms_norm_eps")
        | {"num_layers": 2, "layer_norm_epsilon": 1e-2, "activation_function": "silu"},
        converter_fails="It looks for activation_function, which transformers has renamed",
    ),
    "internlm2": FileCase("internlm2", {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}),
    "jais": FileCase(
        "jais",
        _LAYER_NORMS | {"attention.max_alibi_bias": 8.0, "rope.freq_base": None},
        optional=r"output\.weight|blk.*\.bias",
    ),
    "jais2": Case(without(usual("Jais2ForCausalLM", "jais2", layer_norm_eps=1e-2), "rms_norm_eps")),
    "maincoder": FileCase("maincoder", {}, optional=""),
    "nemotron": Case(
        without(usual("NemotronForCausalLM", "nemotron", norm_eps=1e-2), "rms_norm_eps")
        | {"partial_rotary_factor": 0.5, "attention_bias": True, "mlp_bias": True},
        unlike_converter={r"nemotron\.(.*rms_epsilon|rope\.scaling\.type)": "Neither has any effect"},
    ),
    "orion": FileCase("orion", _LAYER_NORMS),
    "pangu-embedded": FileCase("pangu-embedded", {}, optional=r"output\.weight|.*attn_([qkv]|output)\.bias"),
    "plamo": FileCase("plamo", {}),
    "plamo3": FileCase(
        "plamo3",
        {"attention.sliding_window": 24, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 100.0}
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256},
        edit=lambda tensors: tensors.update({name: x + 1 for name, x in tensors.items() if name.endswith("_norm")}),
    ),
    "xverse": FileCase("xverse", {}),
}
