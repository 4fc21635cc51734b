from tests.support import architectures
from tests.support.projectors import COLOURS, FIRST_ADDED, Case

TOKENS = ("<|image_start|>", "<|image_end|>", "<|patch|>", "<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>")
_TEXT = {key: value for key, value in architectures.CASES["llama4"].config.items() if key != "architectures"}
_EYE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
_EYE |= {"image_size": 32, "patch_size": 4, "norm_eps": 1e-5, "hidden_act": "gelu", "pixel_shuffle_ratio": 0.5}
_EYE |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 96)

CASES = {
    "llama4": Case(
        {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4", "tie_word_embeddings": False}
        | {"image_token_index": FIRST_ADDED + 2, "vision_config": _EYE}
        | {"text_config": _TEXT | {"vocab_size": FIRST_ADDED + len(TOKENS)}},
        COLOURS
        | {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 32, "width": 32}, "max_patches": 6},
        size=(131, 70),
        plain_size=(32, 32),
        tokens=TOKENS,
        unlike_converter={r".*\.(ln2|attn_post_norm)\.": "the converter gives this norm the name of Gemma 4's"},
    )
}
