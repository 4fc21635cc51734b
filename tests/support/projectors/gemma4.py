from tests.support import architectures
from tests.support.projectors import FIRST_ADDED, Case

TOKENS = ("<|image>", "<image|>", "<|image|>")
WITH_AUDIO = {r"a\.|mm\.a\.|clip\.((has_)?audio|vision\.projector_type)": "the converter also writes the audio encoder"}
_IDS = {"boi_token_id": FIRST_ADDED, "eoi_token_id": FIRST_ADDED + 1, "image_token_id": FIRST_ADDED + 2}
_EYE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
_EYE |= {"num_key_value_heads": 4, "patch_size": 4, "position_embedding_size": 256}
_EYE |= {"use_clipped_linears": True, "standardize": True}
_UNIFIED = {"patch_size": 4, "pooling_kernel_size": 3, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80}
_EAR = {"audio_embed_dim": 32, "audio_samples_per_token": 32, "hidden_size": 32, "output_proj_dims": 32}


def _edit(tensors):
    """Calmer queries, and bounds that cut off some of each matrix's input and output."""
    architectures.CASES["gemma4"].edit(tensors)
    for name in tensors:
        if name.endswith(("_min", "_max")):
            tensors[name] += 1.8 if name.endswith("max") else -1.8


def _case(family, model_type, vision, audio, **text):
    own = architectures.CASES["gemma4-experts" if audio else "gemma4"].config
    own = own | {"model_type": f"{model_type}_text", "vocab_size": FIRST_ADDED + len(TOKENS)} | text
    config = {"architectures": [f"{family}ForConditionalGeneration"], "model_type": model_type, "audio_config": audio}
    config |= _IDS | {"text_config": {key: own[key] for key in own if key != "architectures"}, "vision_config": vision}
    preprocessor = {"image_processor_type": f"{family}ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
    preprocessor |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return Case(config, preprocessor, (131, 70), (120, 84), TOKENS, _edit, WITH_AUDIO)


CASES = {
    "gemma4": _case(
        "Gemma4", "gemma4", _EYE, None, use_bidirectional_attention="vision", vocab_size_per_layer_input=FIRST_ADDED + 3
    ),
    "gemma4-unified": _case("Gemma4Unified", "gemma4_unified", _UNIFIED, _EAR, enable_moe_block=False),
}
