"""Rotated weights on the device."""

import pytest

from tests.support import engine, rotated
from tests.support.architectures import EXACT


@pytest.mark.parametrize("name", ["llama-some", "llama-wide", "qwen35", "qwen3moe"])
def test_the_logits_are_llama_cpps(tmp_path, device, name):
    model = engine.load(rotated.write(tmp_path, name), devices=[device], n_gpu_layers=99)
    logits = engine.decode_all(engine.context(model, **EXACT), rotated.TOKENS)
    assert engine.relative_error(logits[-1], rotated.recorded(name)) < 2e-3
