from tests.support.projectors import COLOURS, TEXT, Case

TOKENS = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
)
SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIGLIP |= {"image_size": 32, "patch_size": 4, "layer_norm_eps": 1e-2, "hidden_act": "gelu_pytorch_tanh"}

CASES = {
    "idefics3": Case(
        {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "scale_factor": 4,
            "tie_word_embeddings": False,
            "text_config": TEXT | {"model_type": "llama", "vocab_size": TEXT["vocab_size"] + len(TOKENS)},
            "vision_config": SIGLIP | {"model_type": "idefics3_vision"},
        },
        COLOURS
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 96},
            "max_image_size": {"longest_edge": 32},
        },
        size=(131, 60),
        plain_size=(96, 64),
        tokens=TOKENS,
    )
}
