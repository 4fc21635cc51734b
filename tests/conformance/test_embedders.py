"""The encoders beside sentence-transformers, llama.cpp and its converter. Run with -s to see the errors."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from pyllama import Llama
from pyllama.api.model import core_model
from pyllama.common.embedding import embed, joined_tokens, normalize
from pyllama.core.pooling import Pooling
from tests.conformance import oracles, record_embedders
from tests.conformance.converter import llama_cpp_converter
from tests.support import embedders, engine, probes
from tests.support.embedders import CONFIGS, EXACT, ROWS, TOKENS
from tests.support.server import serving

MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
IN_LLAMA_CPP = [name for name in CONFIGS if name not in ("mpnet", "qwen3-dense")]  # it lacks the second's activation
SHORT = ["A cat sleeps.", "Use <s>old</s> text, <mask> or [SEP].", "  Café, 12 €, 東京 \n"]


def long_text():
    return " ".join(engine.public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8").split()[:600])


def token_embeddings(path):
    """Of length one, as llama.cpp has no Normalize module."""
    return normalize(embed(engine.context(engine.load(path), **EXACT), [TOKENS], Pooling.NONE)[0][ROWS], 2)


def test_the_recorded_results_are_still_the_oracles(tmp_path):
    recorded, fresh = probes.recorded("embedders"), record_embedders.answers(tmp_path)
    assert recorded.keys() == fresh.keys()
    assert max(engine.relative_error(np.float32(recorded[key]), np.float32(fresh[key])) for key in fresh) < 1e-3


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_llama_cpp_embeds_alike_from_our_file(tmp_path, name):
    path = embedders.gguf(tmp_path, name)
    error = engine.relative_error(
        token_embeddings(path), normalize(record_embedders.llama_cpp_result(path, "tokens"), 2)
    )
    print(f"\n{name}: {error:.1e} from llama.cpp")
    assert error < 2e-3


def test_the_converters_files_give_the_same_results(tmp_path):
    with llama_cpp_converter() as convert:
        for name in sorted(set(IN_LLAMA_CPP) - {"jina-bert-v3"}):  # of which it takes only the authors' own class
            own = embedders.gguf(tmp_path, name)
            theirs = convert(tmp_path / name, own, sentence_transformers_dense_modules=True)
            if name == "gemma-embedding":  # it leaves out the period, which is 6 in the published model
                theirs = engine.rewrite(
                    theirs, tmp_path / "period.gguf", {f"{name}.attention.sliding_window_pattern": 3}
                )
            assert engine.relative_error(token_embeddings(theirs), token_embeddings(own)) < 1e-5, name
            if (scores := embedders.recorded("scores", name)) is not None:
                assert engine.relative_error(embedders.results(engine.load(theirs), name)["scores"], scores) < 1e-4


def test_mpnet_embeds_short_and_long_texts_as_in_sentence_transformers(from_hub):
    texts, path = [*SHORT, long_text()], from_hub(MPNET)
    oracle = SentenceTransformer(MPNET, device="cpu")
    expected = oracle.encode(texts, batch_size=1, normalize_embeddings=True)
    with serving("-m", path, "--truncate") as server:
        served = [one["embedding"] for one in server.post("/v1/embeddings", input=texts)["data"]]
    for found in (served, Llama(path, embedding=True).embed(texts, normalize=True)):
        cosines = (np.array(found) * expected).sum(-1)
        print(f"\nleast cosine {cosines.min():.7f}")
        assert cosines.min() >= 0.9999
    vocab = core_model(engine.load(path, vocab_only=True)).vocab
    assert joined_tokens(vocab, ["a cat", "a dog"]) == oracle.tokenizer("a cat", "a dog")["input_ids"]


@torch.no_grad()
@pytest.mark.parametrize("task", ["", "-finetuned-sst-2-english"])
def test_distilbert_embeds_and_classifies_as_in_transformers(from_hub, task):
    folder, llama = oracles.checkpoint_folder(DISTILBERT + task), Llama(from_hub(DISTILBERT + task), embedding=True)
    kind = transformers.AutoModelForSequenceClassification if task else transformers.AutoModel
    model, tokenizer = kind.from_pretrained(folder), oracles.transformers_tokenizer(folder)
    for text in [*SHORT, long_text()[:1000]]:
        expected = model(torch.tensor([tokenizer.encode(text)]))[0][0].numpy()
        error = engine.relative_error(np.array(llama.embed(text)), expected)
        print(f"\nrelative error {error:.1e}")
        assert error < 5e-3
