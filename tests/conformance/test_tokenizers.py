import random

import pytest

import include_api as api
from pyllama.common.locate import HubOptions, hub_model
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from tests.conformance import oracles
from tests.support import probes
from tests.support.engine import load_vocab, public_data, rewrite

FRAGMENTS = [
    *" \t\n\r'.,!?-_/<>|$^`",
    "  ",
    "\r\n",
    "'s",
    "'LL",
    "7",
    "2024",
    "٣",
    "the",
    "Über",
    "ÉTÉ",
    "歪",
    "한",
    "🦙",
]


def texts():
    rng = random.Random(0)
    mixed = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 30))) for _ in range(400)]
    public = [text for text, _ in probes.public_cases(public_data("vocab/ggml-vocab-gpt-2.gguf"))]
    prose = public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8")[:20000]
    return [*public, *probes.TEXTS, *mixed, prose]


def assert_same_tokens(path):
    ours, theirs = load_vocab(path), oracles.LlamaCppVocab(path)
    for text in texts():
        for flags in ((False, False), (True, True), (True, False)):
            tokens = theirs.tokenize(text, *flags)
            assert api.llama_tokenize(ours, text, *flags) == tokens, repr(text)
            assert api.llama_detokenize(ours, tokens, *flags) == theirs.detokenize(tokens, *flags), repr(text)
    return ours, theirs


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(tmp_path, name):
    source = public_data("vocab/ggml-vocab-gpt-2.gguf")
    assert_same_tokens(rewrite(source, tmp_path / "vocab.gguf", {"tokenizer.ggml.pre": name}))


@pytest.mark.parametrize("name", ["smollm", "llama-spm", "gpt-2", "falcon", "starcoder", "deepseek-coder"])
def test_each_vocabulary_matches_llama_cpp_token_for_token(name):
    path = hub_model(probes.SMOL, HubOptions()) if name == "smollm" else public_data(f"vocab/ggml-vocab-{name}.gguf")
    ours, theirs = assert_same_tokens(path)
    for token in range(api.llama_vocab_n_tokens(ours)):
        described = api.llama_token_to_piece(ours, token, 0, False), api.llama_vocab_is_eog(ours, token)
        assert described == theirs.describe(token), token
