from tests.support import architectures
from tests.support.architectures import qwen
from tests.support.projectors import COLOURS, TEXT, Case

TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_FIRST = TEXT["vocab_size"]
_IDS = {"vision_start_token_id": _FIRST, "vision_end_token_id": _FIRST + 1, "image_token_id": _FIRST + 2}
# llama.cpp's converter takes the encoder's epsilon from the language model.
_TEXT = {"vocab_size": _FIRST + len(TOKENS), "rms_norm_eps": 1e-6}


def _case(config, **more):
    patch = config["vision_config"]["patch_size"]
    side = 2 * patch
    preprocessor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "merge_size": 2}
    preprocessor |= {"temporal_patch_size": 2, "min_pixels": 8 * side**2, "max_pixels": 4096 * side**2}
    size = (int(6.8 * side), int(5.2 * side))  # no multiple of a window
    return Case(config | _IDS, COLOURS | preprocessor, size, (6 * side, 5 * side), TOKENS, **more)


_QWEN35 = architectures.CASES["qwen35"]

CASES = {
    "qwen2vl": _case(
        qwen.qwen2vl(**_TEXT),
        unlike_converter={r"clip\.vision\.feed_forward_length": "the converter writes the language model's width"},
    ),
    "qwen25vl": _case(qwen.qwen2vl("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", qwen.EYE_25, **_TEXT)),
    "qwen3vl": _case(qwen.qwen3vl(**_TEXT)),
    "qwen3vlmoe": _case(qwen.qwen3vlmoe(**_TEXT)),
    "qwen35": _case(
        _QWEN35.config
        | {"text_config": _QWEN35.config["text_config"] | _TEXT}
        | {"vision_config": qwen.EYE_3 | {"deepstack_visual_indexes": []}},
        edit=_QWEN35.edit,
    ),
}
