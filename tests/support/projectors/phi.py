import numpy as np

from tests.support import architectures
from tests.support.projectors import COLOURS, FIRST_ADDED, TEXT, Case
from tests.support.projectors.idefics3 import SIGLIP

TOKENS = ("<|image|>",)
_TEXT = TEXT | {"vocab_size": FIRST_ADDED + 1}
_LAYOUT = {"hd_transform_order": "sub_glb", "projection_cls": "mlp", "use_hd_transform": True}
_CLIP = SIGLIP | {"model_type": "clip_vision_model", "num_hidden_layers": 3, "hidden_act": "quick_gelu"}
_EAR = {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2, "nemo_conv_channels": 16}
_EAR |= {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16, "bias_max_distance": 4}
_LORA = {"r": 4, "lora_alpha": 10}


def _renamed(tensors, names):
    for theirs, authors in names.items():
        tensors = {name.replace(theirs, authors): values for name, values in tensors.items()}
    return tensors


def _as_phi3v(folder, tensors, config):
    """transformers lacks it, so it is drawn as a LLaVA."""
    own = {name: values for name, values in tensors.items() if "multi_modal_projector" not in name}
    names = {"language_model.": "", "vision_tower.vision_model.": "vision_tower.", "model.vision_tower": "vision_tower"}
    names |= {"vision_tower.": "model.vision_embed_tokens.img_processor.vision_model."}
    scaling = {"type": "su", "short_factor": [2.0] * 8, "long_factor": [2.0] * 8}
    outer = {"architectures": ["Phi3VForCausalLM"], "model_type": "phi3_v", "vision_config": _CLIP}
    outer |= {"embd_layer": _LAYOUT, "img_processor": {"name": "clip_vision_model"}, "rope_scaling": scaling}
    return _renamed(own, names | {"mm_projector.": "vision_embed_tokens."}), config["text_config"] | outer


def with_adapters(tensors):
    """The same function, from weights that lack the change of an adapter for vision, beside one for speech."""
    parted = {}
    for name, values in tensors.items():
        if not (name.startswith("model.layers.") and name.endswith("_proj.weight")):
            parted[name] = values
            continue
        module, (rows, columns) = name.removesuffix(".weight"), values.shape
        for use in ("speech", "vision"):
            a, b = (f"{module}.lora_{factor}.{use}.weight" for factor in "AB")
            parted[a], parted[b] = (
                np.float32(architectures.drawn(a, (4, columns))),
                np.float32(architectures.drawn(b, (rows, 4))),
            )
        parted[f"{module}.base_layer.weight"] = values - 2.5 * parted[b] @ parted[a]
    return parted


def _as_phi4mm(folder, tensors, config):
    names = {"img_projection_up": "img_projection.0", "img_projection_down": "img_projection.2"}
    names |= {"global_img_feature_extensor": "glb_GN", "sub_img_feature_extensor": "sub_GN"}
    outer = {"architectures": ["Phi4MMForCausalLM"], "model_type": "phi4mm", "vision_lora": _LORA}
    return _renamed(with_adapters(tensors), names), config | outer | {"embd_layer": {"image_embd_layer": _LAYOUT}}


CASES = {
    "phi3v": Case(
        {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "tie_word_embeddings": False}
        | {"text_config": _TEXT | {"model_type": "phi3", "original_max_position_embeddings": 512}}
        | {"vision_config": _CLIP},
        COLOURS | {"num_crops": 6},
        size=(131, 70),
        plain_size=(96, 64),
        tokens=TOKENS,
        layout=_as_phi3v,
        own_projector="phi3v",
        llama_cpp_lacks=True,
    ),
    "phi4mm": Case(
        _TEXT
        | {"architectures": ["Phi4MultimodalForCausalLM"], "model_type": "phi4_multimodal", "audio_config": _EAR}
        | {"tie_word_embeddings": True, "original_max_position_embeddings": 1024}
        | {"vision_config": SIGLIP | {"num_hidden_layers": 3, "crop_size": 32, "image_token_id": FIRST_ADDED}},
        COLOURS
        | {"image_processor_type": "Phi4MultimodalImageProcessor", "size": {"height": 32, "width": 32}}
        | {"patch_size": 4, "dynamic_hd": 6},
        size=(131, 70),  # with an odd number of rows of patches in its last crops
        plain_size=(96, 64),
        tokens=TOKENS,
        layout=_as_phi4mm,
        llama_cpp_lacks=True,
    ),
}
