"""A file whose keys are damaged is refused as it loads, with the cause."""

import numpy as np
import pytest

from pyllama.errors import ModelFileError
from tests.support import encoder_models, engine, variants
from tests.support.variants import Variant

PAIR = np.array([1, 2], np.int32)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        *((name, "block_count", 2**32 - 1, "at most 4096") for name in ("gemma3", "smollm3", "qwen35", "nemotron_h")),
        *((name, "attention.value_length", 2**32 - 1, "attn_qkv") for name in ("gpt2", "gptneox", "dbrx", "openelm")),
        *((name, "rope.freq_base_swa", -1.0, "freq_base_swa is -1") for name in ("gemma2", "gemma4", "gpt-oss")),
        ("gemma3", "rope.freq_base_swa", 0.0, "freq_base_swa is 0"),
        ("llama", "rope.freq_base", 1.0, r"llama\.rope\.freq_base is 1"),
        *(
            ("llama", key, 1e-40, rf"llama\.{key} is .*at least")
            for key in ("rope.scaling.factor", "rope.scale_linear")
        ),
        ("gptneox", "hidden_activation", PAIR, "hidden_activation must be of type str"),
        ("qwen1", "attention.layer_norm_epsilon", PAIR, "layer_norm_epsilon must be of type float"),
    ],
)
def test_a_damaged_key_is_refused(tmp_path, name, key, value, cause):
    with pytest.raises(ModelFileError, match=cause):
        engine.load(variants.write(tmp_path, Variant(name, {key: value})))


def test_key_heads_must_fit_nomic_berts_joined_matrix(tmp_path):
    path = encoder_models.gguf(tmp_path, "nomic-bert")
    with pytest.raises(ModelFileError, match="attn_qkv"):
        engine.load(engine.rewrite(path, tmp_path / "damaged.gguf", {"nomic-bert.attention.head_count_kv": 1}))
