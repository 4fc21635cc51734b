from tests.support.projectors import COLOURS, FIRST_ADDED, TEXT, Case

TOKENS = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
_TEXT = TEXT | {"model_type": "mistral", "head_dim": 16, "sliding_window": None, "rms_norm_eps": 1e-5}
_TEXT |= {"vocab_size": TEXT["vocab_size"] + len(TOKENS)}
# llama.cpp's converter finds linear_2 only if there are three layers.
_EYE = {"model_type": "pixtral", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
_EYE |= {"num_attention_heads": 4, "image_size": 64, "patch_size": 4, "rope_theta": 10000.0}


def _case(model_class, model_type, activation, side, **outer):
    config = {"architectures": [model_class], "model_type": model_type, "tie_word_embeddings": False}
    config |= {"image_token_index": FIRST_ADDED, "vision_feature_layer": -1}
    config |= {"text_config": _TEXT, "vision_config": _EYE | {"hidden_act": activation}}
    # transformers' processor gives the image processor the side of a token, in place of a patch's.
    preprocessor = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}, "patch_size": side}
    return Case(config | outer, COLOURS | preprocessor, (131, 70), (56, 40), TOKENS)


CASES = {
    "pixtral": _case("LlavaForConditionalGeneration", "llava", "silu", 4, vision_feature_select_strategy="full"),
    "mistral3": _case(
        "Mistral3ForConditionalGeneration", "mistral3", "gelu", 8, spatial_merge_size=2, multimodal_projector_bias=False
    ),
}
