"""What the one case of each older dense architecture leaves unchecked."""

import numpy as np

from pyllama.ggml import GgufFile
from tests.support import architectures, engine, tiny
from tests.support.architectures import EXACT, TOKENS


def test_chameleon_gives_the_tokens_of_images_the_lowest_logit(tmp_path):
    path, images = architectures.gguf(tmp_path, "chameleon"), [5, 6, 40]
    masked = engine.rewrite(path, tmp_path / "masked.gguf", {"chameleon.image_token_ids": np.int32(images)})
    expected = engine.logits_of(path, TOKENS[:8], **EXACT).copy()
    expected[:, images] = np.finfo(np.float32).min
    np.testing.assert_array_equal(engine.logits_of(masked, TOKENS[:8], **EXACT), expected)


def test_internlm3_converts_as_a_llama(tmp_path):
    plain = architectures.converted(tiny.write_checkpoint(tmp_path / "llama"))
    config = {"architectures": ["InternLM3ForCausalLM"], "model_type": "internlm3"}
    path = architectures.converted(tiny.write_checkpoint(tmp_path / "internlm3", config=config))
    assert GgufFile(path).metadata["general.architecture"] == "llama"
    np.testing.assert_array_equal(engine.logits_of(path, TOKENS[:8]), engine.logits_of(plain, TOKENS[:8]))
