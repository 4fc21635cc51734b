import re

from tests.support.projectors import COLOURS, FIRST_ADDED, TEXT, Case
from tests.support.projectors.idefics3 import SIGLIP

TOKENS = ("<start_of_image>", "<end_of_image>", "<image_soft_token>")

_TEXT = TEXT | {"model_type": "gemma3_text", "vocab_size": FIRST_ADDED + len(TOKENS), "head_dim": 16}
_TEXT |= {"query_pre_attn_scalar": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
# As the published one: heads of width 72, a width that is 16 past a multiple of 32, and patches of 14 pixels.
_EYE = {"hidden_size": 288, "intermediate_size": 304, "image_size": 168, "patch_size": 14, "vision_use_head": False}


def _norms_near_one(tensors):
    """One is added to those of Gemma, and not to SigLIP's."""
    for name in tensors:
        if name.endswith("norm.weight") and "vision_tower" not in name:
            tensors[name] -= 1


def as_published(folder, tensors, config):
    """transformers 5 saves the encoder one level higher."""
    return {re.sub(r"tower\.(vision_model\.)?", "tower.vision_model.", name): tensors[name] for name in tensors}, config


CASES = {
    "gemma3": Case(
        {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "mm_tokens_per_image": 16}
        | {"boi_token_index": FIRST_ADDED, "eoi_token_index": FIRST_ADDED + 1, "image_token_index": FIRST_ADDED + 2}
        | {"text_config": _TEXT, "vision_config": SIGLIP | _EYE | {"model_type": "siglip_vision_model"}},
        COLOURS
        | {"image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 16}
        | {"size": {"height": 168, "width": 168}},
        size=(231, 100),
        plain_size=(168, 168),
        tokens=TOKENS,
        layout=as_published,
        edit=_norms_near_one,
        unlike_converter={r"mm\.input_projection": "the converter rounds it to F16"},
    )
}
