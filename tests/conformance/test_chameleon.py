"""Chameleon beside llama.cpp, with a vocabulary that is large enough for it."""

import numpy as np

from tests.conformance.record_architectures import checkpoint_shapes, llama_cpp_logits
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, TOKENS, Case

IMAGES = range(4, 8196)


def test_the_logits_of_text_match_and_those_of_images_are_the_lowest(tmp_path, monkeypatch):
    name = "chameleon"
    changes = {"vocab_size": 8256, "vocabulary_map": {f"IMGIMG{token}": token for token in IMAGES}}
    monkeypatch.setitem(CASES, name, Case(CASES[name].config | changes))
    path = architectures.converted(architectures.write_checkpoint(tmp_path / name, name, checkpoint_shapes(name)))
    ours, theirs = engine.logits_of(path, TOKENS, **EXACT), llama_cpp_logits(path)
    assert engine.relative_error(np.delete(ours, IMAGES, 1), np.delete(theirs, IMAGES, 1)) < 2e-3
    assert (ours[:, IMAGES] == np.finfo(np.float32).min).all()
