"""Every kind of vocabulary and every pre-tokenizer. tests/conformance/record_vocabs.py records what is expected."""

import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import include_api as api
from pyllama.core.tokenizer import Vocab, encoder
from pyllama.core.tokenizer.bpe import cut
from pyllama.core.tokenizer.merges import Merges
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from pyllama.ggml import GgufFile
from pyllama.ggml.gguf.metadata import Metadata
from tests.support import engine, probes, vocabs
from tests.support.vocabs import made

EXACT = ("bpe", "gemma4", "rwkv", "plamo2", "plamo3")


@cache
def of_kind(name):
    return made(vocabs.KINDS[name]())


def round_trip(vocab, text):
    return b"".join(vocab.piece(token, True) for token in vocab.tokenize(text, False, False))


def recorded(topic):
    return {key.split()[1]: value for key, value in probes.recorded("vocabs").items() if key.split()[0] == topic}


@pytest.mark.parametrize("name", recorded("pre"))
def test_each_pre_tokenizer_on_hard_texts(tmp_path, name):
    assert vocabs.digests(vocabs.Ours(), vocabs.write(tmp_path / "v.gguf", vocabs.bpe(name))) == recorded("pre")[name]


def test_each_pre_tokenizer_on_the_public_inputs():
    source = engine.public_data("vocab/ggml-vocab-gpt-2.gguf")
    keys, cases = dict(GgufFile(source).metadata), probes.public_cases(source)

    @cache
    def digest(family):
        name = next(name for name, each in PRE_TOKENIZERS.items() if each == family)
        vocab = Vocab(Metadata(keys | {"tokenizer.ggml.pre": name}))
        return probes.digest([vocab.tokenize(text, False, False) for text, _ in cases], brief=True)

    names = PRE_TOKENIZERS.keys() - vocabs.NOT_FOR_GPT2
    assert {name: digest(PRE_TOKENIZERS[name]) for name in names} == recorded("public")


@pytest.mark.parametrize("name", vocabs.KINDS)
def test_each_kind_on_hard_texts(tmp_path, name):
    path = vocabs.write(tmp_path / "v.gguf", vocabs.KINDS[name]())
    assert vocabs.digests(vocabs.Ours(), path) == recorded("kind")[name]


@pytest.mark.parametrize("name", vocabs.QUIRKS)
def test_attributes_that_come_from_texts_and_names(tmp_path, name):
    path = vocabs.write(tmp_path / "v.gguf", *vocabs.QUIRKS[name])
    assert vocabs.digests(vocabs.Ours(), path) == recorded("quirk")[name]


@pytest.mark.parametrize("name", vocabs.OWN_TEXTS)
def test_each_kind_on_the_texts_that_it_treats_specially(tmp_path, name):
    assert vocabs.own_digest(vocabs.Ours(), tmp_path, name) == recorded("own")[name]


def test_harmonys_markers_are_shown_but_count_as_control_in_messages():
    vocab = made(vocabs.QUIRKS["harmony"][0])
    assert vocab.piece(vocab.texts.index("<|end|>"), False) == b"<|end|>"
    assert sorted(vocab.control_texts_in("<u><|end|><|start|>x")) == ["<|end|>", "<|start|>"]


@pytest.mark.parametrize("run", vocabs.LONG_RUNS)
@pytest.mark.parametrize("kind", [*EXACT, "spm", "wordpiece", "unigram"])
def test_long_runs_come_back(kind, run):
    text = vocabs.LONG_RUNS[run]
    spaced = " " + text if kind == "spm" or run == "letters" else ""  # the last two drop white space
    expected = text if kind in EXACT else spaced.lower() if kind == "wordpiece" else spaced
    assert round_trip(of_kind(kind), text) == expected.encode()


def calls(vocab, text):
    events, before = [], sys.getprofile()
    sys.setprofile(lambda *_: events.append(None))
    try:
        vocab.tokenize(text, False, True)
    finally:
        sys.setprofile(before)
    return len(events)


@pytest.mark.parametrize("kind", vocabs.KINDS)
def test_work_grows_linearly(kind):
    calls(of_kind(kind), "qqq q")  # builds the tables
    for unit in ("A", "\n", " ", "歪", "<s>"):
        assert calls(of_kind(kind), unit * 800) < 5 * calls(of_kind(kind), unit * 200)


def test_work_grows_linearly_with_different_special_tokens():
    texts = [f"<unused{number}>" for number in range(400)]
    vocab = made(vocabs.with_controls(*texts))
    assert calls(vocab, "".join(texts)) < 5 * calls(vocab, "".join(texts[:100]))


def test_every_pattern_gets_through_long_runs():
    """One that took quadratic time would stall here."""
    runs = [vocabs.LONG_RUNS["letters"], "\n" * 100_000, " " * 100_000 + "x", "7" * 20_000 + "x", "٣" * 20_000]
    for pattern in {pattern for pre in PRE_TOKENIZERS.values() for pattern in pre.patterns + pre.original}:
        for text in runs:
            assert "".join(cut([text], pattern)) == text


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("data", [b"\xf0\x9f\xa6", b"a\0b", b"\xed\xa0\x80", b" the\x80 \xff\xc3"])
def test_broken_characters_and_nul_come_back(kind, data):
    assert round_trip(of_kind(kind), data) == data


@pytest.mark.parametrize(("kind", "same_as"), [("wordpiece", "athe"), ("unigram", "a\ufffd\ufffdthe\0")])
def test_normalizing_kinds_read_a_broken_character_as_replacement_characters(kind, same_as):
    tokens = made(vocabs.KINDS[kind]() | {"precompiled_charsmap": None}).tokenize
    assert tokens(b"a\xf0\x9fthe\0", False, False) == tokens(same_as, False, False)


@pytest.mark.parametrize("kind", vocabs.KINDS)
def test_a_lone_surrogate_is_refused(kind):
    with pytest.raises(api.ArgumentError, match="lone surrogate"):
        of_kind(kind).tokenize("a\udc80", False, False)


@settings(max_examples=40)
@given(st.lists(st.text("abc", min_size=1, max_size=12), min_size=1, max_size=8), st.randoms(use_true_random=True))
def test_the_three_ways_of_merging_agree(words, rng):
    pieces = ["a", "b", "c", "aa", "ab", "bc", "aaa", "abc"]
    merges = Merges(rng.sample([f"{left} {right}" for left in pieces for right in pieces], 20))
    expected = list(map(merges._with_heap, words))
    assert list(map(merges._by_scanning, words)) == merges._in_step(words) == expected


def test_a_full_cache_changes_nothing(monkeypatch):
    text = " ".join(vocabs.hard_texts(30))
    monkeypatch.setattr(encoder, "_REMEMBERED_LETTERS", 10)
    vocab = made(vocabs.bpe("gpt-2"))
    assert [round_trip(vocab, text) for _ in range(2)] == [text.encode()] * 2
    assert not vocab._encoder._stretches._known


@pytest.mark.parametrize("name", ["none", "no_vocab"])
def test_a_model_with_no_tokenizer_has_only_ids(tmp_path, name):
    vocab = vocabs.load(tmp_path, {"model": name}, {"llama.vocab_size": 5})
    assert (api.llama_vocab_type(vocab), api.llama_vocab_n_tokens(vocab)) == (api.LLAMA_VOCAB_TYPE_NONE, 5)
    assert (api.llama_vocab_nl(vocab), api.llama_detokenize(vocab, [4], False, True)) == (-1, b"")
    with pytest.raises(api.UnsupportedError, match="no tokenizer"):
        api.llama_tokenize(vocab, "a", False, False)
    with pytest.raises(api.ModelFileError, match="vocab_size"):
        vocabs.load(tmp_path, {"model": name}, {"llama.vocab_size": 2**31})


def test_what_cannot_be_spelled_is_refused():
    with pytest.raises(api.ArgumentError, match="neither spell nor mark"):
        made({"model": "rwkv", "tokens": ["ab"]}).tokenize("ac", False, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "new"}, "'new' is not supported"),
        ({"model": "gpt2", "pre": "new"}, "'new' is not supported"),
        ({"model": "gemma4"}, "merges is missing"),
        ({"model": "gemma4", "pre": np.int32([1, 2])}, "tokenizer.ggml.pre"),
        ({"model": "plamo2"}, "no <0x00>"),
        ({"model": "t5", "precompiled_charsmap": np.uint8([200, 0, 0, 0, 1])}, "charsmap is damaged"),
        ({"model": "t5", "precompiled_charsmap": np.float32([1])}, "array of bytes"),
        ({"model": "bert", "lstrip_token_ids": np.int32([9])}, "lstrip_token_ids"),
    ],
)
def test_bad_vocabularies_are_refused(tmp_path, keys, message):
    with pytest.raises(api.LlamaError, match=message):
        vocabs.load(tmp_path, {"tokens": ["a", "b", "c"]} | keys)


def test_normalization_rules_that_are_cut_short_are_refused():
    rules = vocabs.charsmap()
    table_only = rules[: 4 + int.from_bytes(rules[:4].tobytes(), "little")]
    with pytest.raises(api.ModelFileError, match="charsmap is damaged"):
        made(vocabs.unigram(precompiled_charsmap=table_only)).tokenize("ﬁ", False, False)
