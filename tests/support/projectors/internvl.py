import re
from dataclasses import replace

import numpy as np

from tests.support.projectors import COLOURS, FIRST_ADDED, TEXT, Case

TOKENS = ("<img>", "</img>", "<IMG_CONTEXT>")
_TEXT = TEXT | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "tie_word_embeddings": False}
_TEXT |= {"vocab_size": TEXT["vocab_size"] + len(TOKENS), "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
# llama.cpp's converter finds the projector's fourth module only if there are four layers.
_EYE = {"architectures": ["InternVisionModel"], "model_type": "internvl_vision", "hidden_act": "gelu"}
_EYE |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
_EYE |= {"image_size": [32, 32], "patch_size": [4, 4]}
_SMALL = {"norm_type": "layer_norm", "attention_bias": True, "use_qk_norm": False, "layer_norm_eps": 1e-2}
_LARGE = {"norm_type": "rms_norm", "attention_bias": False, "use_qk_norm": True, "layer_norm_eps": 1e-6}
_RENAMED = {  # from transformers' names to the authors'
    r"^vision_tower": "vision_model",
    r"cls_token": "class_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"position_embeddings": "position_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"attention\.projection_layer": "attn.proj",
    r"attention\.([qkv])_": r"attn.\1_",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"lambda_": "ls",
    r"multi_modal_projector\.layer_norm": "mlp1.0",
    r"multi_modal_projector\.linear_1": "mlp1.1",
    r"multi_modal_projector\.linear_2": "mlp1.3",
}


def _as_the_authors(folder, tensors, config):
    for pattern, own in _RENAMED.items():
        tensors = {re.sub(pattern, own, name): values for name, values in tensors.items()}
    for name in [name for name in tensors if ".attn.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    eye = config["vision_config"] | {"model_type": "intern_vit_6b", "image_size": 32, "patch_size": 4}
    eye["qkv_bias"], eye["qk_normalization"] = eye.pop("attention_bias"), eye.pop("use_qk_norm")
    own = {"architectures": ["InternVLChatModel"], "model_type": "internvl_chat", "downsample_ratio": 0.5}
    own |= {"dynamic_image_size": True, "force_image_size": 32, "min_dynamic_patch": 1, "max_dynamic_patch": 6}
    own |= {"ps_version": "v2", "select_layer": -1, "use_thumbnail": True}
    return tensors, own | {"llm_config": config["text_config"], "vision_config": eye}


def _under_model(folder, tensors, config):
    """As transformers has them in memory. llama.cpp's converter takes its layout only so."""
    moved = {re.sub(r"^(?=vision_tower|multi_modal)", "model.", name): values for name, values in tensors.items()}
    return moved, config


def _case(eye, **more):
    config = {"architectures": ["InternVLForConditionalGeneration"], "model_type": "internvl"}
    config |= {"downsample_ratio": 0.5, "image_token_id": FIRST_ADDED + 2, "tie_word_embeddings": False}
    preprocessor = {"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": 32, "width": 32}}
    preprocessor |= {"crop_to_patches": True, "max_patches": 6}
    parts = {"text_config": _TEXT, "vision_config": _EYE | eye}
    return Case(config | parts, COLOURS | preprocessor, (131, 80), (96, 64), TOKENS, **more)


_BY_SIZE = "it takes RMS norms only for an encoder of width 3200 with 45 layers"
_LARGE_CASE = _case(_LARGE, unlike_llama_cpp=_BY_SIZE)

CASES = {
    "internvl": _case(_SMALL, layout=_as_the_authors),
    "internvl-large": replace(_LARGE_CASE, layout=_as_the_authors),
    "internvl-hf": _case(_SMALL, layout=_under_model),
    "internvl-hf-large": replace(_LARGE_CASE, converter_fails="it finds no tensors without model. before their names"),
}
