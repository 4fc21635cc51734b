"""Keys that change how text is cut, and files that lack one."""

import json

import pytest

import include_api as api
from pyllama.common.chat import ChatFormat, ChatRequest
from tests.support import engine, hf_tokenizers, probes, tokenizer_keys, vocabs


@pytest.fixture(scope="module")
def recorded():
    return json.loads(tokenizer_keys.RECORDING.read_text())


@pytest.mark.parametrize("name", tokenizer_keys.FILES)
def test_a_key_gives_the_tokens_and_texts_of_llama_cpp(tmp_path, recorded, name):
    vocab = vocabs.load(tmp_path, tokenizer_keys.FILES[name]())
    for text, (tokens, back) in zip(tokenizer_keys.TEXTS, recorded[name], strict=True):
        assert api.llama_tokenize(vocab, text, False, True) == tokens, ascii(text)
        assert api.llama_detokenize(vocab, tokens, False, False).decode() == back


def test_a_converted_metaspace_step_puts_a_space_only_where_hugging_face_does(tmp_path, recorded):
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"tokenizer.json": tokenizer_keys.metaspace()}))
    assert [vocab.tokenize(text, False, True) for text in tokenizer_keys.TEXTS] == recorded["converted"]


@pytest.mark.parametrize("scheme", ["always", "sometimes"])
def test_a_prepend_scheme_that_bpe_lacks_is_refused_by_name(tmp_path, scheme):
    with pytest.raises(api.LlamaError, match=f"prepend_scheme is '{scheme}'"):
        vocabs.load(tmp_path, vocabs.bpe("sarvam-moe") | {"metaspace.prepend_scheme": scheme})


@pytest.mark.parametrize("name", ["gpt-2", "falcon", "starcoder", "deepseek-coder"])
def test_a_known_vocabulary_needs_no_name_for_its_pre_tokenizer(tmp_path, caplog, name):
    source = engine.public_data(f"vocab/ggml-vocab-{name}.gguf")
    vocab = engine.load_vocab(engine.rewrite(source, tmp_path / "old.gguf", {"tokenizer.ggml.pre": None}))
    for text, tokens in probes.public_cases(source):
        assert api.llama_tokenize(vocab, text, False, False) == tokens, ascii(text)
    assert "pre-tokenizer" not in caplog.text


def test_a_chat_gets_a_space_only_at_its_start(tmp_path, recorded):
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"tokenizer.json": tokenizer_keys.metaspace()}))
    tokens = (
        ChatFormat(vocab, "{{ messages[0].content }}<s>a</s> b")
        .prepare(ChatRequest([{"role": "user", "content": "ab"}]))
        .tokens
    )
    assert tokens == recorded["converted"][tokenizer_keys.TEXTS.index("ab<s>a</s> b")]
