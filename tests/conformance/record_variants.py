"""Records what llama.cpp computes from older and rarer files, and transformers from the model that the docs add."""

import ctypes
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from tests.conformance import oracles
from tests.support import variants
from tests.support.architectures import EXACT, TOKENS

_OPTIONS = EXACT | {"n_threads": 1, "n_threads_batch": 1}


def _logits_after_embeddings(path):
    model, rows = llama_cpp.Llama(str(path), verbose=False, **_OPTIONS), variants.EMBEDDINGS
    batch = llama_cpp.llama_batch(n_tokens=len(rows), embd=rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)))
    assert llama_cpp.llama_decode(model.ctx, batch) == 0
    return np.array(llama_cpp.llama_get_logits_ith(model.ctx, -1)[: model.n_vocab()], np.float32)


def _rank(path, text=TOKENS):
    model = llama_cpp.Llama(str(path), embedding=True, verbose=False, **_OPTIONS)
    tokens = (llama_cpp.llama_token * len(text))(*text)
    assert llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(tokens, len(text))) == 0
    return np.array(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[:2], np.float32)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        answers = {"arcee": oracles.transformers_logits(variants.write_arcee(folder / "arcee"), TOKENS)[-1]}
        answers["helium"] = oracles.transformers_logits(variants.write_helium(folder / "helium"), TOKENS)[-1]
        for label, variant in variants.VARIANTS.items():
            answers[label] = oracles.llama_cpp_logits(variants.write(folder, variant), TOKENS, **_OPTIONS)[-1]
        for case in variants.TAKE_EMBEDDINGS:
            answers[f"{case} embeddings"] = _logits_after_embeddings(variants.write(folder, variants.Variant(case)))
        answers["reranker"] = _rank(variants.write(folder, variants.RERANKER))
        for label, keys in variants.CLASSIFIERS.items():
            answers[f"classifier {label}"] = _rank(variants.write_classifier(folder, keys), variants.CLASSIFIED)
    np.savez_compressed(variants.RECORDING, **answers)


if __name__ == "__main__":
    main()
