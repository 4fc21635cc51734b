from tests.support import architectures
from tests.support.projectors import COLOURS, FIRST_ADDED, Case

TOKENS = ("<|begin_of_image|>", "<|end_of_image|>", "<|image|>")
_IDS = {"image_start_token_id": FIRST_ADDED, "image_end_token_id": FIRST_ADDED + 1, "image_token_id": FIRST_ADDED + 2}
_EYE = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 64, "num_heads": 4}
_EYE |= {"image_size": 44, "patch_size": 4, "rms_norm_eps": 1e-2, "hidden_act": "silu", "spatial_merge_size": 2}


def _case(family, model_type, text, sections=(2, 3, 3)):
    own = architectures.CASES[text].config
    own = {
        key: own[key] for key in own.keys() - {"architectures", "rope_theta", "use_qk_norm", "partial_rotary_factor"}
    }
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections}
    own |= {"model_type": f"{model_type}_text", "vocab_size": FIRST_ADDED + len(TOKENS), "head_dim": 16}
    own |= {"rope_parameters": rope | {"partial_rotary_factor": sum(sections) / 8}}
    config = {"architectures": [f"{family}ForConditionalGeneration"], "model_type": model_type} | _IDS
    preprocessor = {"image_processor_type": "Glm4vImageProcessor", "patch_size": 4}
    preprocessor |= {"size": {"shortest_edge": 2 * 8 * 64, "longest_edge": 2 * 4096 * 64}}  # of two frames
    return Case(
        config | {"text_config": own, "vision_config": _EYE, "tie_word_embeddings": False},
        COLOURS | preprocessor,
        (54, 41),
        (56, 40),
        TOKENS,
        unlike_converter={r"clip\.vision\.feed_forward_length": "the converter writes the merger's width"},
    )


CASES = {
    "glm4v": _case("Glm4v", "glm4v", "glm4", (2, 1, 1)),
    "glm4v-experts": _case("Glm4vMoe", "glm4v_moe", "glm4moe", (2, 1, 1)),
    "glm-ocr": _case("GlmOcr", "glm_ocr", "glm4"),
}
