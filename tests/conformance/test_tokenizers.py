"""Tokenizers against the llama.cpp of llama-cpp-python."""

import re

import pytest

from pyllama.common.hub.locate import HubOptions, hub_model
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from tests.conformance import oracles
from tests.conformance.vocab_oracle import Oracle
from tests.support import probes, vocabs
from tests.support.engine import public_data, rewrite

PUBLIC = ["llama-spm", "gpt-2", "falcon", "starcoder", "deepseek-coder", "bert-bge"]
IN_THE_SOURCE = ["deepseek-llm", "gemma-4", "llama-bpe", "nomic-bert-moe", "phi-3", "qwen2", "qwen35"]


@pytest.fixture(scope="module")
def oracle():
    oracle = Oracle()
    yield oracle
    oracle.close()


def assert_same(oracle, path, count=400):
    public = [text for text, _ in probes.public_cases(public_data("vocab/ggml-vocab-gpt-2.gguf"))]
    prose = public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8")[:20000]
    texts = [prose, *public, *probes.TEXTS, *vocabs.hard_texts(count), " " * 1500 + "x", "7" * 100]
    ours, theirs = (vocabs.answers(library, path, texts) for library in (vocabs.Ours(), oracle))
    for part in ("ids", "texts"):
        for text, mine, expected in zip(texts, ours[part], theirs[part], strict=True):
            assert mine == expected, repr(text)
    assert ours["tokens"] == theirs["tokens"]
    return ours["summary"], theirs["summary"]


def test_the_pre_tokenizers_are_those_that_llama_cpp_knows(oracle, tmp_path):
    source = (oracles.llama_cpp_source() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    names = set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) | set(PRE_TOKENIZERS)
    assert {name for name in names if oracle.load(vocabs.write(tmp_path / "v.gguf", vocabs.bpe(name)))} == set(
        PRE_TOKENIZERS
    )


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(oracle, tmp_path, name):
    ours, theirs = assert_same(oracle, vocabs.write(tmp_path / "small.gguf", vocabs.bpe(name)))
    assert ours == theirs
    source = public_data("vocab/ggml-vocab-gpt-2.gguf")
    if name not in vocabs.NOT_FOR_GPT2:
        assert_same(oracle, rewrite(source, tmp_path / "gpt-2.gguf", {"tokenizer.ggml.pre": name}), 50)


@pytest.mark.parametrize("name", vocabs.KINDS)
def test_each_kind_matches_llama_cpp(oracle, tmp_path, name):
    ours, theirs = assert_same(oracle, vocabs.write(tmp_path / "vocab.gguf", vocabs.KINDS[name]()))
    assert ours == theirs


@pytest.mark.parametrize("name", ["smollm", *PUBLIC, *IN_THE_SOURCE])
def test_each_real_vocabulary_matches_llama_cpp_token_for_token(oracle, name):
    if name == "smollm":
        assert_same(oracle, hub_model(probes.SMOL, HubOptions()))
    else:
        folder = public_data("vocab") if name in PUBLIC else oracles.llama_cpp_source() / "models"
        assert_same(oracle, folder / f"ggml-vocab-{name}.gguf")
