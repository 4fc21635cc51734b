import heapq

import pytest
from hypothesis import given
from hypothesis import strategies as st

import include_api as api
from tests.support import engine, probes, tiny


def public_vocab(name):
    return engine.public_data(f"vocab/ggml-vocab-{name}.gguf")


@pytest.fixture(scope="module", params=["bpe", "spm"])
def complete_vocab(request, tiny_path):
    """One that has a token for every byte."""
    return engine.load_vocab(tiny_path if request.param == "bpe" else public_vocab("llama-spm"))


def round_trip(vocab, text):
    tokens = api.llama_tokenize(vocab, text, False, False)
    data = b"".join(api.llama_token_to_piece(vocab, token, 0, False) for token in tokens)
    return data.removeprefix(b" ") if api.llama_vocab_type(vocab) == api.LLAMA_VOCAB_TYPE_SPM else data


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "falcon", "starcoder", "deepseek-coder", "bert-bge"])
def test_the_public_cases(name):
    vocab, cases = engine.load_vocab(public_vocab(name)), probes.public_cases(public_vocab(name))
    assert len(cases) > 40
    for text, expected in cases:
        assert api.llama_tokenize(vocab, text, False, False) == expected, repr(text)


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "tekken", "default"])
def test_other_pre_tokenizers_on_the_public_inputs(tmp_path, name):
    source = public_vocab("gpt-2")
    vocab = engine.load_vocab(engine.rewrite(source, tmp_path / "vocab.gguf", {"tokenizer.ggml.pre": name}))
    tokens = [api.llama_tokenize(vocab, text, False, False) for text, _ in probes.public_cases(source)]
    assert [probes.digest(ids, brief=True) for ids in tokens] == probes.recorded("tokenizers")[f"pre-{name}"]


@pytest.mark.parametrize("name", ["smollm", "llama-spm", "gpt-2"])
def test_special_tokens_and_detokenizing_match_llama_cpp(smol_path, name):
    vocab = engine.load_vocab(smol_path if name == "smollm" else public_vocab(name))
    for text, expected in zip(probes.TEXTS, probes.recorded("tokenizers")[name], strict=True):
        assert api.llama_tokenize(vocab, text, False, False) == expected["plain"]
        assert api.llama_tokenize(vocab, text.encode(), True, True) == expected["special"]
        texts = [api.llama_detokenize(vocab, expected["special"], *flags) for flags in ((True, False), (False, True))]
        assert [text.decode() for text in texts] == expected["texts"]


@pytest.mark.parametrize("text", ["A" * 131072, "\n" * 100_000, " " * 100_000], ids=["letters", "newlines", "spaces"])
def test_long_runs_round_trip_in_near_linear_work(smol_path, monkeypatch, text):
    pops, pop = [], heapq.heappop
    monkeypatch.setattr(heapq, "heappop", lambda heap: pops.append(1) or pop(heap))
    assert round_trip(engine.load_vocab(smol_path), text) == text.encode()
    assert 0 < len(pops) < 3 * len(text)


@given(st.binary() | st.text().map(str.encode) | st.sampled_from([b"\xf0\x9f\xa6", b"a\0b", b"\xed\xa0\x80"]))
def test_any_bytes_round_trip(complete_vocab, data):
    is_spm = api.llama_vocab_type(complete_vocab) == api.LLAMA_VOCAB_TYPE_SPM
    assert round_trip(complete_vocab, data) == (data.replace("▁".encode(), b" ") if is_spm else data)


def test_a_lone_surrogate_is_refused(complete_vocab):
    with pytest.raises(api.ArgumentError, match=r"lone surrogate, U\+D83E, at 2"):
        api.llama_tokenize(complete_vocab, "ab\ud83e", False, False)


def test_a_byte_that_has_no_token_is_left_out_with_a_warning(smol, caplog):
    assert round_trip(api.llama_model_get_vocab(smol), b"a\x1db") == b"ab"
    assert "0x1D" in caplog.text


def test_what_a_vocabulary_says_of_its_tokens(tiny_model):
    vocab = api.llama_model_get_vocab(tiny_model)
    assert (api.llama_vocab_bos(vocab), api.llama_vocab_eos(vocab), api.llama_vocab_sep(vocab)) == (0, 2, -1)
    assert [token for token in range(tiny.N_VOCAB) if api.llama_vocab_is_eog(vocab, token)] == [0, 2]
    assert [api.llama_vocab_nl(vocab)] == tiny.byte_tokens(b"\n")
    assert [api.llama_token_to_piece(vocab, 1, 0, special) for special in (False, True)] == [b"", b"<|im_start|>"]
    assert [api.llama_token_to_piece(vocab, 264, lstrip, False) for lstrip in (0, 1, 5)] == [b"  ", b" ", b""]
    assert api.llama_vocab_get_attr(vocab, tiny.N_VOCAB - 1) == api.LLAMA_TOKEN_ATTR_UNUSED
    for token in (-1, tiny.N_VOCAB):
        with pytest.raises(api.ArgumentError, match=f"no token {token}"):
            api.llama_token_to_piece(vocab, token, 0, False)
