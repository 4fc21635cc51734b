"""The 150 small models of llama.cpp's test-llama-archs. Run with -s to see the errors."""

import os
from pathlib import Path

import pytest

from pyllama.errors import LlamaError
from tests.conformance import oracles, saved_models
from tests.support import engine
from tests.support.architectures import EXACT

# docs/models.md gives the reasons.
REFUSED = {"moshi-dense", "pockettts-dense", "qwen3tts-dense", "zonos3-moe", "refact-moe"}
DIFFERENT = {"falcon-h1-dense", "phimoe-moe", "qwen2vl-dense", "refact-dense"}


@pytest.fixture
def files(tmp_path):
    """LLAMA_CPP_TEST_MODELS may name a folder that keeps them between runs."""
    folder = Path(os.environ.get("LLAMA_CPP_TEST_MODELS", tmp_path))
    if not any(folder.glob("*.gguf")):
        saved_models.write_models(oracles.llama_cpp_source(), folder)
    return sorted(folder.glob("*.gguf"))


def test_all_but_a_few_agree_with_llama_cpp(files):
    errors, refused = {}, set()
    for path in files:
        try:
            logits = engine.logits_of(path, saved_models.TOKENS, **EXACT)
        except LlamaError as error:
            refused.add(path.stem)
            print(error)
        else:
            errors[path.stem] = engine.relative_error(logits, saved_models.llama_cpp_logits(path))
            print(f"{path.stem}: {errors[path.stem]:.1e}")
    different = {name for name, error in errors.items() if not error < 1e-2}
    print(f"{len(errors) - len(different)} of {len(files)} agree")
    assert (len(files), refused, different) == (150, REFUSED, DIFFERENT)
