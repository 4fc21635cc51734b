"""Checkpoints that have only a tokenizer, in the forms that Hugging Face's have."""

import base64
import json

import numpy as np
from safetensors.numpy import save_file

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.vocabulary import vocabulary_keys
from pyllama.core.tokenizer import Vocab
from pyllama.ggml.gguf.metadata import Metadata
from tests.support import vocabs

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_GPT2 = _BYTES | {"use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|\p{{N}}{{1,3}}"
    rf"|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
_THREES = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_FLINT = _GPT4O.replace(rf"\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*", r" ?[\p{P}\p{S}]+[\r\n]*")
_DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)


def _splits(*patterns, behavior="Isolated", invert=False):
    return [{"type": "Split", "pattern": {"Regex": text}, "behavior": behavior, "invert": invert} for text in patterns]


def _added(token, text, special=True, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {"id": token, "content": text, "special": special, "normalized": not special} | plain | flags


def bpe(steps, nfc=False, whole_words=False):
    keys = vocabs.bpe("gpt-2")
    ids = {text: token for token, text in enumerate(keys["tokens"])}
    return {
        "added_tokens": [_added(1, "<s>", rstrip=True), _added(2, "</s>", lstrip=True), _added(4, "<u>", False)],
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps if steps[-1] == _GPT2 else [*steps, _BYTES]},
        "model": {"type": "BPE", "vocab": ids, "merges": keys["merges"], "ignore_merges": whole_words},
    }


def whitespace():
    keys = vocabs.letter_bpe(" ")
    ids = {text: token for token, text in enumerate(keys["tokens"])}
    merges = [merge for merge in keys["merges"] if all(part in ids for part in merge.split(" "))]
    return {
        "added_tokens": [_added(1, "<s>"), _added(2, "</s>")],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }


def mmbert():
    """Its runs of line ends are added tokens."""
    content = whitespace()
    keys = vocabs.letter_bpe()
    ids = {text: token for token, text in enumerate(keys["tokens"])} | {"<bos>": len(keys["tokens"])}
    merges = [merge for merge in keys["merges"] if all(part in ids for part in merge.split(" "))]
    line_ends = [_added(ids[text], text, False, normalized=False) for text in ids if set(text) == {"\n"}]
    return {
        "added_tokens": [*content["added_tokens"], *line_ends, _added(ids["<bos>"], "<bos>")],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        "model": content["model"] | {"vocab": ids, "merges": merges},
    }


def _frame(tokens):
    parts = [{"SpecialToken": {"id": text, "type_id": 0}} for text in tokens]
    single = [*parts[:-1], {"Sequence": {"id": "A", "type_id": 0}}, parts[-1]]
    known = {text: {"id": text, "ids": [token], "tokens": [text]} for text, token in tokens.items()}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": known}


def wordpiece(lowercase=True, strip_accents=None, ideographs=True):
    controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = sorted({*vocabs.pieces(" "), *"abcdefghilmnoprstuvοδςσ", "ᄒ", "ᅡ", "ᆫ"})
    texts = [*controls, *(lead + p for p in pieces if p.isalnum() or len(p) == 1 for lead in ("", "##") if p != "▁")]
    texts = [text for text in texts if text.isprintable() and " " not in text]
    normalizer = {"clean_text": True, "handle_chinese_chars": ideographs, "strip_accents": strip_accents}
    return {
        "added_tokens": [*map(_added, range(5), controls), _added(len(texts), "camelCase", False)],
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase} | normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _frame({"[CLS]": 2, "[SEP]": 3}),
        "model": {
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 12,
            "vocab": {text: token for token, text in enumerate(texts)},
        },
    }


def unigram():
    controls = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [piece for piece in vocabs.pieces("▁") if "▁" not in piece[1:]]
    scores = np.random.RandomState(0).uniform(-15, -2, len(pieces)).astype(np.float32).tolist()
    rules = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(vocabs.charsmap()).decode()}
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]
    vocab = [*([text, 0.0] for text in controls), *map(list, zip(pieces, scores, strict=True))]
    return {
        "added_tokens": list(map(_added, range(4), controls)),
        "normalizer": rules,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": _frame({"<s>": 0, "</s>": 2}),
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocab},
    }


# By the name that conversion should give each.
BPE = {
    "gpt-2": lambda: bpe([_GPT2]),
    "smollm": lambda: bpe([_DIGITS, _GPT2]),
    "llama-bpe": lambda: bpe(_splits(_GPT4), whole_words=True),
    "smaug-bpe": lambda: bpe(_splits(_GPT4, behavior="Removed", invert=True)),
    "qwen2": lambda: bpe(_splits(_GPT4.replace("{1,3}", "")), nfc=True),
    "qwen35": lambda: bpe(
        _splits(rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}")
    ),
    "gpt-4o": lambda: bpe(_splits(_GPT4O), whole_words=True),
    "tekken": lambda: bpe(_splits(_GPT4O.replace(f"{_ENDINGS}?", "").replace("{1,3}", "")), whole_words=True),
    "tiny_aya": lambda: bpe(_splits(r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "deepseek-v3": lambda: bpe(_splits(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK)),
    "deepseek-coder": lambda: bpe([*_splits("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"), _DIGITS]),
    "tekken-num3": lambda: bpe(_splits(_GPT4O.replace(f"{_ENDINGS}?", "").replace(r"\p{N}{1,3}", _THREES))),
    "minicpm5": lambda: bpe(_splits(r"\p{N}{1,3}", _GPT4.replace("{1,3}", "+")), whole_words=True),
    "ufakzeka": lambda: bpe(_splits(_GPT4.replace("{1,3}", "").removeprefix(f"{_ENDINGS}|"))),
    "k2-horizon": lambda: bpe(_splits(_GPT4.replace(r"\p{L}+", r"(?:\p{L}|\p{M}|\u200C|\u200D)+"))),
    "flint": lambda: bpe(_splits(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", _FLINT)),
    "whitespace": whitespace,
    "chameleon": lambda: bpe(
        [
            *_splits("<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z", r"([\t\n]|    |  )"),
            *(_DIGITS, {"type": "Punctuation", "behavior": "Isolated"}, _GPT2),
        ]
    ),
    "mmbert": mmbert,
    "bloom": lambda: bpe(_splits(r" ?[^(\s|[.,!?…。，、।۔،])]+")),
}
ALL = BPE | {
    "uncased": wordpiece,
    "cased": lambda: wordpiece(lowercase=False),
    "with-accents": lambda: wordpiece(strip_accents=False),
    "without-accents": lambda: wordpiece(lowercase=False, strip_accents=True, ideographs=False),
    "unigram": unigram,
}


def texts(count, is_unigram=False):
    """Without what docs/tokenizers.md lists as different from Hugging Face's tokenizers."""
    changes = str.maketrans("ſ▁", "s_") | (str.maketrans("", "", "\x85\u200dﾞ") if is_unigram else {})
    return [text.translate(changes).replace("<s>", "<s> \n.") for text in vocabs.hard_texts(count)]


def write(folder, files, size=None):
    """`files` has JSON objects, text or bytes by name."""
    folder.mkdir(exist_ok=True)
    size = size or len(files["tokenizer.json"]["model"]["vocab"]) + 2
    for name, content in ({"config.json": {"vocab_size": size}} | files).items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    save_file({"embedding": np.zeros((size, 1), np.float32)}, folder / "model.safetensors")
    return folder


def keys(folder):
    return vocabulary_keys(Checkpoint(folder))


def converted(folder):
    return Vocab(Metadata(keys(folder)))
