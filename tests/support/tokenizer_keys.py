"""Vocabularies with keys that llama.cpp build 9222 does not read. Their answers come from a later llama.cpp."""

from tests.support import probes, vocabs

RECORDING = probes.RECORDED / "tokenizer_keys.json"
TEXTS = ["ab", " ab a", "  a", "<s>ab", "ab<s>a</s> b", "", "the e\u0301te\u0301 \u00e9t\u00e9"]
FILES = {
    "first": lambda: vocabs.bpe("sarvam-moe") | {"metaspace.prepend_scheme": "first"},
    "first in SentencePiece": lambda: vocabs.with_controls() | {"metaspace.prepend_scheme": "first"},
    "composed": lambda: vocabs.unigram(add_space_prefix=True) | {"normalizer.nfc": True},
    "accents": lambda: vocabs.wordpiece() | {"normalizer.strip_accents": False},
}


def metaspace():
    """A tokenizer.json like Mistral's."""
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b", "ab"]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "added_tokens": [{"id": at, "content": text, "special": True} | plain for at, text in enumerate(texts[:3])],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": {text: at for at, text in enumerate(texts)},
            "merges": [["▁", "a"], ["▁", "b"], ["a", "b"]],
        },
    }
