import base64
import io

import pytest
import sentencepiece

from pyllama.errors import ModelFileError, UnsupportedError
from tests.support import hf_tokenizers, probes, vocabs

BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "Café", "##s", "\u2028", "!", "##"]


@pytest.fixture(scope="module")
def unigram_model():
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([probes.PROSE]), model_writer=proto, vocab_size=45, minloglevel=2
    )
    return proto.getvalue()


@pytest.mark.parametrize("name", hf_tokenizers.ALL)
def test_each_form_tokenizes_as_hugging_face_does(tmp_path, name):
    folder = hf_tokenizers.write(tmp_path, {"tokenizer.json": hf_tokenizers.ALL[name]()})
    assert hf_tokenizers.keys(folder)["tokenizer.ggml.pre"] == (name if name in hf_tokenizers.BPE else "default")
    vocab = hf_tokenizers.converted(folder)
    tokens = [vocab.tokenize(text, True, True) for text in hf_tokenizers.texts(40, name == "unigram")]
    assert probes.digest(tokens) == probes.recorded("vocabs")[f"converted {name}"]


@pytest.mark.parametrize(("settings", "word"), [({}, 5), ({"do_lower_case": False}, 6)])
@pytest.mark.parametrize(("line_end", "encoding"), [(" \n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_vocab_txt_as_it_may_be_saved(tmp_path, settings, word, line_end, encoding):
    files = {"vocab.txt": "".join(text + line_end for text in BERT).encode(encoding), "tokenizer_config.json": settings}
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, files, len(BERT)))
    assert vocab.texts[4:] == ["[MASK]", "▁cafe", "▁Café", "s", "▁\u2028", "▁!", "▁##"]
    assert vocab.tokenize("Cafés! [MASK] tea", True, True) == [2, word, 7, 9, 4, 1, 3]
    assert (vocab.bos, vocab.eos, vocab.roles.tokens["sep"], vocab.add_sep) == (2, 3, 3, False)


@pytest.mark.parametrize("name", ["vocab.txt", "merges.txt"])
def test_an_empty_list_of_tokens_or_merges_is_refused(tmp_path, name):
    with pytest.raises(ModelFileError, match=f"{name} is empty"):
        hf_tokenizers.keys(hf_tokenizers.write(tmp_path, {name: " \n", "vocab.json": {"a": 0}}, 1))


@pytest.mark.parametrize("text", [probes.PROSE, *vocabs.hard_texts(5)])
def test_a_unigram_model_file_tokenizes_as_sentencepiece_does(tmp_path, unigram_model, text):
    expected = sentencepiece.SentencePieceProcessor(model_proto=unigram_model).encode(text)
    files = {"spiece.model": unigram_model, "tokenizer_config.json": {"extra_ids": 2, "eos_token": "</s>"}}
    t5 = hf_tokenizers.converted(hf_tokenizers.write(tmp_path / "t5", files, 47))
    assert (t5.tokenize(text, True, False), t5.texts[45:]) == ([*expected, 2], ["<extra_id_1>", "<extra_id_0>"])
    xlm = hf_tokenizers.converted(hf_tokenizers.write(tmp_path / "xlm", {"sentencepiece.bpe.model": unigram_model}, 47))
    assert xlm.tokenize(text, True, False) == [0, *(token + 1 if token else 3 for token in expected), 2]
    assert (xlm.roles.tokens["mask"], xlm.add_sep) == (46, True)


@pytest.mark.parametrize("size", [0, 100, -5])
def test_a_sentencepiece_model_that_is_cut_short_is_refused(tmp_path, unigram_model, size):
    with pytest.raises(ModelFileError, match="cut short"):
        hf_tokenizers.keys(hf_tokenizers.write(tmp_path, {"spiece.model": unigram_model[:size]}, 45))


@pytest.mark.parametrize("name", ["gpt-2", "uncased", "unigram"])
def test_a_step_that_gguf_cannot_describe_is_refused(tmp_path, name):
    content = hf_tokenizers.ALL[name]() | {"normalizer": {"type": "NFKD"}}
    with pytest.raises(UnsupportedError, match="NFKD"):
        hf_tokenizers.keys(hf_tokenizers.write(tmp_path, {"tokenizer.json": content}))


def test_composing_a_pile_of_accents_ends(tmp_path):
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"tokenizer.json": hf_tokenizers.BPE["qwen2"]()}))
    text = vocab.detokenize(vocab.tokenize("e" + "\u0301\u0316" * 20_000, False, False), False, False).decode()
    assert (text[0], len(text)) == ("é", 40_000)


def test_bpe_normalizes_to_nfkc(tmp_path):
    content = hf_tokenizers.BPE["smollm"]() | {"normalizer": {"type": "NFKC"}}
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"tokenizer.json": content}))
    tokens = vocab.tokenize("\ufb01ne\u00a0x\u00b2 \uff21e\u0301 \uff76\uff9e", False, False)
    assert tokens == vocab.tokenize("fine x2 A\u00e9 \u30ac", False, False)


def test_hunyuans_ranks_are_merged_as_tiktoken_does(tmp_path):
    """The token abc comes before its part bc, which is listed twice. No two tokens make xyz."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"abc", b"bc", b"bc", b"xyz"]
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, {"hy.tiktoken": lines}, 259 + 210))
    assert vocab.tokenize("<|startoftext|>xyz abcd<|extra_0|>", True, True) == [260, 258, 32, 256, 100, 264]
    assert (vocab.bos, vocab.eos) == (261, 262)


def test_gemmas_sentencepiece_model_has_no_space_prefix_and_tokens_for_runs_of_spaces(tmp_path):
    proto, symbols = io.BytesIO(), ["▁▁", "▁▁▁"]
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "user_defined_symbols": symbols}
    options |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([probes.PROSE]), model_writer=proto, **options)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    added = {"added_tokens_decoder": {theirs.piece_to_id(text): {"content": text} for text in symbols}}
    files = {"tokenizer.model": proto.getvalue(), "tokenizer_config.json": added}
    vocab, text = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, files, 300)), "the   one  and the other"
    assert vocab.tokenize(text, False, False) == theirs.encode(text)
    assert vocab.detokenize(theirs.encode(text), False, False).decode() == text


def test_gemma_4s_tokenizer_keeps_its_merges_and_shows_the_marks_of_tool_calls(tmp_path):
    texts = ["<bos>", "<|tool_call>", '<|"|>', "▁", "a", "b", "▁a", "ab"]
    content = {
        "added_tokens": [{"id": at, "content": texts[at], "special": True} for at in range(3)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": {text: at for at, text in enumerate(texts)}}
        | {"merges": [["▁", "a"], ["a", "b"]]},
    }
    files = {"tokenizer.json": content, "tokenizer_config.json": {"bos_token": "<bos>"}}
    vocab = hf_tokenizers.converted(hf_tokenizers.write(tmp_path, files))
    assert (vocab.kind, vocab.tokenize("ab ab", True, False)) == ("gemma4", [0, 7, 6, 5])
    assert vocab.detokenize([0, 1, 2], False, False) == b'<|tool_call><|"|>'
