"""A seeded text, and tiny F32 models on which llama.cpp and pyllama differ only by rounding."""

import numpy as np

from tests.support import engine

_WORDS = ["the", "one", "two", "12", "AAAA", "lighthouse", "é", "keeper,", "on", "end.\n", "<|im_end|>"]
TEXT = " ".join(np.random.RandomState(5).choice(_WORDS, 200)) + "\n"


def write_text(folder):
    (folder / "text.txt").write_bytes(TEXT.encode())
    return folder / "text.txt"


def model(folder, name="llama"):
    """It adds BOS, so that where BOS goes shows in the results."""
    return engine.rewrite(
        engine.tiny_gguf(folder, name), folder / f"{name}.gguf", {"tokenizer.ggml.add_bos_token": True}
    )
