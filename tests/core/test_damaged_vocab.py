"""Whatever a vocabulary's keys hold, it is refused by a LlamaError, or it works."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.core.grammar import Constraint, GrammarSampler
from pyllama.errors import ArgumentError, LlamaError
from tests.support import vocabs
from tests.support.fuzzing import accepts, refusable
from tests.support.grammars import allowed
from tests.support.vocabs import CONTROL, NORMAL, USER_DEFINED, made

MODELS = ("llama", "gpt2", "gemma4", "bert", "t5", "rwkv", "plamo2", "none")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["a", "b", "ab", "▁", "▁a", " ", "\n", "\0", "é", "<s>", "</s>", "<unk>", "<|end|>", "\\x", "\\", "]", "^", ""]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 5, 6, -1, 300, 2**31 - 1])
KEYS = """
    pre merges scores token_type bos_token_id eos_token_id unknown_token_id seperator_token_id add_bos_token
    add_space_prefix remove_extra_whitespaces precompiled_charsmap lstrip_token_ids rstrip_token_ids max_word_length
    normalizer.lowercase ignore_merges tokens
"""
VALUES = st.one_of(
    NUMBERS,
    st.booleans(),
    TEXTS,
    st.lists(TEXTS, max_size=4),
    st.lists(NUMBERS, max_size=3).map(np.int32),
    st.binary(max_size=16).map(lambda data: np.frombuffer(b"\4\0\0\0" + data, np.uint8)),
    st.just(np.full(300, np.nan, np.float32)),
)
TOKENS = st.tuples(TEXTS, NUMBERS, st.sampled_from([0, -1, 1e38, -1e38, np.inf, -np.inf, np.nan]))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@accepts(0.1)
@settings(max_examples=150)
@given(
    st.sampled_from(MODELS),
    st.lists(TOKENS, max_size=8),
    st.sampled_from([True, True, False]),
    st.just({}) | st.dictionaries(st.sampled_from(KEYS.split()), VALUES, min_size=1, max_size=2),
    TEXTS,
)
def test_any_vocabulary_is_refused_or_works(model, tokens, is_complete, changes, text):
    if is_complete:
        tokens = tokens + [(byte, vocabs.BYTE, 0) for byte in BYTES] + [(letter, NORMAL, 0) for letter in "ab▁"]
    texts, types, scores = ([token[at] for token in tokens] for at in range(3))
    keys = {"model": model, "pre": "gpt-2", "merges": ["a b", "▁ a", " ", "ab"], "tokens": texts}
    with refusable(LlamaError):
        vocab = made(keys | {"token_type": np.int32(types), "scores": np.float32(scores)} | changes)
        vocab.detokenize(range(len(vocab)), True, True)
        assert vocab.newline < len(vocab)
        assert all(0 <= token < len(vocab) for token in vocab.tokenize(f"{text} ab\n{text}", True, True))
        mask = allowed(GrammarSampler(vocab, Constraint.regex("a+")), vocab)
        assert len(mask) == len(vocab)
        assert set(b"".join(vocab.piece(token, False) for token in np.flatnonzero(mask).tolist())) == set(b"a")


@pytest.mark.parametrize("model", ["t5", "rwkv", "plamo2", "bert"])
def test_a_huge_token_takes_memory_in_proportion(model):
    word = "ab" * 10_000
    texts = ["▁", word, word[:65], word[:64], "a", "b", *BYTES]
    vocab = made({"model": model, "tokens": texts, "scores": np.full(len(texts), -1, np.float32)})
    tracemalloc.start()
    try:
        found = [vocab.tokenize(word[:length], False, False)[-1] for length in (64, 65)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == [3, 2]
    assert peak < 100 * len(word)


def split_in_turn(vocab, text):
    """As llama.cpp does it: a pass over the fragments for each special token, from the longest."""
    fragments = [text]
    for token in sorted(range(len(vocab)), key=lambda token: -len(vocab.texts[token].encode())):
        passed = []
        for fragment in fragments:
            parts = fragment.split(vocab.texts[token]) if isinstance(fragment, str) else [fragment]
            for part in parts[1:]:
                parts[0] = parts[0].rstrip() if token == 0 else parts[0]
                passed += [parts[0], token]
                parts[0] = part.lstrip() if token == 1 else part
            passed.append(parts[0])
        fragments = passed
    return [fragment for fragment in fragments if fragment != ""]


@given(
    st.lists(st.text("ab ", min_size=1, max_size=3), min_size=2, max_size=5, unique=True), st.text("ab ", max_size=14)
)
def test_special_tokens_that_overlap_are_cut_out_longest_first(texts, text):
    strips = {"lstrip_token_ids": np.int32([0]), "rstrip_token_ids": np.int32([1])}
    vocab = made({"model": "rwkv", "tokens": texts, "token_type": np.full(len(texts), USER_DEFINED), **strips})
    assert vocab.split_special(text, False) == split_in_turn(vocab, text)


def test_surrogates_cannot_pass_for_a_special_token():
    vocab = made({"model": "rwkv", "tokens": ["a", "<s>"], "token_type": np.int32([NORMAL, CONTROL])})
    with pytest.raises(ArgumentError, match="lone surrogate"):
        vocab.split_special("<s>\ud800\ud800\ud800", True)
