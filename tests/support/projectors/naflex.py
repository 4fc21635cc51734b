from tests.support import architectures
from tests.support.projectors import COLOURS, FIRST_ADDED, LLAMA, Case, siglip_keys, siglip_shapes
from tests.support.projectors.gemma3 import as_published

TOKENS = ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
TOKENS += tuple(f"<|img_row_{row}_col_{column}|>" for row in (1, 2, 3) for column in (1, 2, 3))
_TEXT = {key: value for key, value in architectures.CASES["lfm2"].config.items() if key != "architectures"}
# llama.cpp's converter takes only patches of 16 pixels, 256 positions, and three layers or more.
_EYE = {"model_type": "siglip2_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
_EYE |= {
    "num_attention_heads": 4,
    "patch_size": 16,
    "num_patches": 256,
    "layer_norm_eps": 1e-2,
    "vision_use_head": False,
}

CASES = {
    "lfm2": Case(
        {"architectures": ["Lfm2VlForConditionalGeneration"], "model_type": "lfm2_vl", "image_token_id": FIRST_ADDED}
        | {"text_config": _TEXT | {"vocab_size": FIRST_ADDED + len(TOKENS)}, "vision_config": _EYE}
        | {"projector_hidden_size": 96},
        COLOURS
        | {"image_processor_type": "Lfm2VlImageProcessor", "tile_size": 64, "max_tiles": 6, "resample": 3}
        | {"min_image_tokens": 8, "max_image_tokens": 72, "max_pixels_tolerance": 1.5},
        size=(450, 290),
        plain_size=(576, 128),
        tokens=TOKENS,
        layout=as_published,
    ),
    "phi4": Case(
        LLAMA,
        {},
        size=(48, 20),
        plain_size=(48, 20),
        own_keys=siglip_keys("phi4", image_min_pixels=16 * 16, image_max_pixels=100 * 16),
        own_shapes=siglip_shapes(64)
        | {"mm.0.weight": (96, 64), "mm.0.bias": (96,), "mm.2.weight": (64, 96), "mm.2.bias": (64,)},
    ),
}
