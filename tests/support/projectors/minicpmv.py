import re

import numpy as np

from tests.support import architectures, tiny
from tests.support.projectors import COLOURS, FIRST_ADDED, LLAMA, Case, siglip_keys, siglip_shapes
from tests.support.projectors.idefics3 import SIGLIP

TOKENS = ("<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>", "<|image_pad|>")
_IDS = dict(
    zip(("image_start_id", "image_end_id", "slice_start_id", "slice_end_id"), range(FIRST_ADDED, 2**31), strict=False)
)
_IDS |= {"image_token_id": FIRST_ADDED + 6, "newline_id": tiny.tokenizer_json()["model"]["vocab"]["Ċ"]}
_N_VOCAB = {"vocab_size": FIRST_ADDED + len(TOKENS)}
_QWEN35 = architectures.CASES["qwen35"]
_RESAMPLER = {"query": (8, 256), "pos_embed_k": (4, 256), "kv.weight": (256, 64), "proj.weight": (256, 256)}
_RESAMPLER |= {f"ln_{part}.{end}": (256,) for part in ("q", "kv", "post") for end in ("weight", "bias")}
for _part in ("q", "k", "v", "out"):
    _RESAMPLER |= {f"attn.{_part}.weight": (256, 256), f"attn.{_part}.bias": (256,)}


def _edit(tensors):
    language = {name: values for name, values in tensors.items() if not re.search("vision_tower|merger", name)}
    _QWEN35.edit(language)
    tensors |= language


def _case(version, mode, **more):
    config = {"architectures": [f"MiniCPMV{version}ForConditionalGeneration"], "model_type": f"minicpmv{version}"}
    config |= _IDS | {"insert_layer_id": 0, "downsample_mode": mode, "tie_word_embeddings": False}
    # llama.cpp takes only a table of 70 by 70 positions, and one epsilon for all norms.
    config |= {"vision_config": SIGLIP | {"image_size": 280, "layer_norm_eps": 1e-6}}
    config |= {"text_config": _QWEN35.config["text_config"] | _N_VOCAB | {"model_type": "qwen3_5_text"}}
    preprocessor = {"image_processor_type": "MiniCPMV4_6ImageProcessor", "patch_size": 4, "scale_resolution": 64}
    preprocessor |= {"max_slice_nums": 6, "downsample_mode": mode}
    return Case(config, COLOURS | preprocessor, (170, 95), (128, 32), TOKENS, _edit, **more)


CASES = {
    "minicpmv46": _case("4_6", "16x"),
    "minicpmv47": _case("4_7", "4x", marks=(0,)),
    "resampler": Case(
        LLAMA | _N_VOCAB | {"hidden_size": 256, "head_dim": 16},
        {},
        size=(64, 32),
        plain_size=(64, 32),
        tokens=TOKENS,
        own_keys=siglip_keys("resampler", projection_dim=0)
        | {"clip.minicpmv_version": np.int32(3), "clip.minicpmv_query_num": 8},
        own_shapes=siglip_shapes(4900)
        | {"v.post_ln.weight": (64,), "v.post_ln.bias": (64,)}
        | {f"resampler.{name}": shape for name, shape in _RESAMPLER.items()},
    ),
}
