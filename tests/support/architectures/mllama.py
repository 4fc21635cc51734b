from tests.support.architectures import USUAL, Case

_SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TEXT = USUAL | {"model_type": "mllama_text_model", "num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
_TEXT |= {"rope_scaling": _SCALING | {"original_max_position_embeddings": 64}}
_EYE = {"model_type": "mllama_vision_model", "hidden_size": 64, "intermediate_size": 96, "attention_heads": 4}
_EYE |= {"num_hidden_layers": 3, "num_global_layers": 2, "intermediate_layers_indices": [1, 2], "norm_eps": 1e-2}
# A tile has 37 patches, so that some pages of an image hold nothing else.
_EYE |= {"vision_output_dim": 192, "image_size": 24, "patch_size": 4, "max_num_tiles": 4, "hidden_act": "gelu"}
CONFIG = {"architectures": ["MllamaForConditionalGeneration"], "model_type": "mllama"}
CONFIG |= {"text_config": _TEXT, "vision_config": _EYE, "image_token_index": USUAL["vocab_size"]}

CASES = {"mllama": Case(CONFIG, converter_fails="it lacks the model", llama_cpp_aborts="it lacks the model")}
