"""Small vocabularies of every kind, and texts that are hard to tokenize."""

import io
import random
import re
from functools import cache
from itertools import cycle, product

import numpy as np
import sentencepiece

import include_api as api
from pyllama.core.tokenizer import Vocab
from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from pyllama.core.tokenizer.sentencepiece_proto import SentencePieceModel
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.writer import write_gguf
from tests.support import engine, probes, tiny

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_CHARACTERS = " \t\n\r\v\x1c\x85\xa0\u2003\u3000\u200d\ufeff\0'.,!?-_/<>|$^`~()[]+=…。，“€©7٣²Ⅷaǅʰİßﬁ▁\ue000\ufffd"
_WORDS = """
    's 'LL 'Re 'ſ 42 2024 1234567 ٤٥ the The THE camelCase HTTPServer Über ÉTÉ été e\u0301 Ａ ΟΔΟΣ приВет Հայ ა
    歪 漢字 々 𠀀 かな カナ ｶﾞ 한국 ㄅ हिन्दी ไทย عَرَبِي 𝐀 ꀀ 🦙 👩‍👩‍👧 ❤️ 🇫🇷
    <sentinel:12> IMGIMGABZ <s> </s> <u> <mask> [MASK]
"""
FRAGMENTS = [*_CHARACTERS, " ", "  ", "   ", "     ", "\r\n", "\n\n", " \n ", *_WORDS.split()]
LONG_RUNS = {"letters": "A" * 131072, "newlines": "\n" * 100_000, "spaces": " " * 100_000}
ROLES = ("bos", "eos", "eot", "sep", "nl", "pad", "mask")
FIM_ROLES = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep")
SUMMARY = ("type", "n_tokens", *ROLES, *FIM_ROLES, "get_add_bos", "get_add_eos", "get_add_sep")


NOT_FOR_GPT2 = {"soprano", "whitespace"}  # the pre-tokenizers that llama.cpp cannot run on GPT-2's vocabulary


def hard_texts(count, seed=0, fragments=FRAGMENTS):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 24))) for _ in range(count)]


def made(keys):
    return Vocab(Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}))


def write(path, keys, general=()):
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    write_gguf(path, {"general.architecture": "llama", **dict(general), **prefixed}, [])
    return path


def load(folder, keys, general=()):
    return engine.load_vocab(write(folder / "vocab.gguf", keys, general))


class Ours:
    """pyllama, with the methods of the oracle in tests/conformance/vocab_oracle.py."""

    def load(self, path):
        self.vocab = engine.load_vocab(path)
        return True

    def tokenize(self, *arguments):
        return api.llama_tokenize(self.vocab, *arguments)

    def detokenize(self, *arguments):
        return api.llama_detokenize(self.vocab, *arguments)

    def summary(self, names):
        return {name: getattr(api, f"llama_vocab_{name}")(self.vocab) for name in names}

    def tokens(self):
        return [
            (
                api.llama_token_to_piece(self.vocab, token, 0, False),
                api.llama_vocab_get_attr(self.vocab, token),
                api.llama_vocab_is_eog(self.vocab, token),
            )
            for token in range(api.llama_vocab_n_tokens(self.vocab))
        ]


def answers(library, path, texts):
    """What a library says of a file, and makes of each text. The flags take turns."""
    assert library.load(path)
    found = {"summary": library.summary(SUMMARY), "tokens": library.tokens(), "ids": [], "texts": []}
    for text, flags in zip(texts, cycle(product((False, True), repeat=2))):
        found["ids"].append(library.tokenize(text, *flags))
        found["texts"].append(library.detokenize(found["ids"][-1], *flags))
    return found


def digests(library, path):
    texts = [" ".join(hard_texts(60, 2)), *hard_texts(40)]  # the first has enough new words to merge them in step
    return {name: probes.digest(answer) for name, answer in answers(library, path, texts).items()}


def own_digest(library, folder, name):
    keys, fragments = OWN_TEXTS[name]
    return probes.digest(answers(library, write(folder / "own.gguf", keys()), hard_texts(200, 3, fragments.split("_"))))


def public_digest(library, folder, pre):
    """Of llama.cpp's test inputs, in a copy of GPT-2's vocabulary with the key changed."""
    source = engine.public_data("vocab/ggml-vocab-gpt-2.gguf")
    assert library.load(engine.rewrite(source, folder / f"gpt-2-{pre}.gguf", {"tokenizer.ggml.pre": pre}))
    return probes.digest([library.tokenize(text, False, False) for text, _ in probes.public_cases(source)])


def _keys(model, typed, **more):
    rng = random.Random(1)
    scores = np.float32([-rng.randrange(4, 60) / 4 for _ in typed])  # few values, so that there are ties
    return {
        "model": model,
        "tokens": list(typed),
        "token_type": np.int32(list(typed.values())),
        "scores": scores,
        **more,
    }


def _normal(texts):
    return dict.fromkeys(texts, NORMAL)


_BYTES = {f"<0x{byte:02X}>": BYTE for byte in range(256)}
_SPECIAL = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<pad>": CONTROL, "<u>": USER_DEFINED, "[X]": UNUSED}


@cache
def pieces(space):
    """Parts of the hard texts. Some characters are left out, to be unknown."""
    texts = [text.replace(" ", space) for text in (*hard_texts(60, 1), " the a AAAA    \n\n\n")]
    parts = {text[at : at + size] for text in texts for at in range(len(text)) for size in (1, 2, 3, 4)}
    return sorted(part for part in parts - set(_SPECIAL) if not set(part) & set("\0歪🦙ß"))


def bpe(pre):
    own = {"whitespace": _ascii_bpe, "soprano": lambda: letter_bpe(" ") | {"unknown_token_id": 0}}
    keys = (
        own.get(pre, _byte_bpe if PRE_TOKENIZERS[pre].byte_level else letter_bpe)
        if pre in PRE_TOKENIZERS
        else _byte_bpe
    )
    return keys() | {"model": pre if pre == "whitespace" else "gpt2", "pre": pre}


@cache
def _byte_bpe():
    """Any two bytes that meet in the hard texts can merge, so nearly every cut between words changes the tokens."""
    letters = tiny.byte_letters()
    data = [fragment.encode() for fragment in (*FRAGMENTS, "AA")]
    pairs = {(a[-1], b[0]) for a, b in product(data, data)} | {(a[i - 1], a[i]) for a in data for i in range(1, len(a))}
    merges = [f"{letters[a]} {letters[b]}" for a, b in sorted(pairs)]
    random.Random(2).shuffle(merges)
    merges += ["AA AA", "ĠĠ ĠĠ", "ĊĊ ĊĊ"]
    texts = [*letters, *(merge.replace(" ", "") for merge in merges), "the", "Ġthe", "<mask>"]
    return _keys("gpt2", _SPECIAL | _normal(texts) | {"<mask>": CONTROL}, merges=merges)


def letter_bpe(space="▁", is_kept=bool):
    parts = list(filter(is_kept, pieces(space)))
    whole = [piece for piece in parts if not set(piece) & set("\n ")]
    merges = [f"{piece[:at]} {piece[at:]}" for piece in whole for at in range(1, len(piece))]
    random.Random(3).shuffle(merges)
    return _keys("gemma4", _SPECIAL | _BYTES | _normal(parts), merges=merges, bos_token_id=1, add_bos_token=False)


def _ascii_bpe():
    """llama.cpp detokenizes the others as if they were byte-level."""
    return letter_bpe(" ", re.compile("[!-~]+").fullmatch)


def dna(padding):
    keys, ends = _byte_bpe(), ["".join(end) for size in range(1, 7) for end in product("AC", repeat=size)]
    added = ["<dna>", "</dna>", "<oov>", *dict.fromkeys(end.ljust(6, padding) + "\ue000" for end in ends)]
    typed = dict(zip(keys["tokens"], keys["token_type"], strict=True)) | _normal(added)
    return _keys("hybriddna", typed, merges=keys["merges"], pre="qwen2", dna_auto_tags=padding == "N")


def wordpiece():
    parts = [piece for piece in {piece.lower() for piece in pieces(" ")} if piece.isalnum() or len(piece) == 1]
    texts = [prefix + piece for piece in sorted({*parts, *"abcdefghilmnoprstuv", "ᄒ"}) for prefix in ("▁", "")]
    roles = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2, "padding_token_id": 3}
    return _keys("bert", _SPECIAL | _normal(text for text in texts if text != "▁"), **roles)


@cache
def charsmap():
    """SentencePiece's own rules for NFKC, from a model that it trains on one word."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab"]), model_writer=proto, model_type="char", vocab_size=6, minloglevel=2
    )
    return np.frombuffer(SentencePieceModel.parse(proto.getvalue()).charsmap, np.uint8)


def unigram(**more):
    return _keys("t5", _SPECIAL | _normal(pieces("▁")), unknown_token_id=0, eos_token_id=2, padding_token_id=3, **more)


def rwkv():
    data = [*(bytes([byte]) for byte in range(256)), *(piece.encode()[:5] for piece in pieces(" "))]
    return _keys("rwkv", {"<s>": CONTROL} | _normal(repr(piece)[2:-1] for piece in data) | {"[X]": UNUSED})


def with_controls(*texts, **keys):
    return _keys("llama", _SPECIAL | dict.fromkeys(texts, CONTROL) | _BYTES | _normal("▁abx"), **keys)


# Vocabularies whose tokens get attributes from their texts, or from the model's name.
QUIRKS = {
    "harmony": (with_controls("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|unused1|>"), {}),
    "solar": (with_controls("<|channel|>", "<|constrain|>", "<|end|>", "<|flush|>", "<|calls|>", ""), {}),
    "gemma4": (with_controls("<turn|>", "<|tool_response>", "<eos>", eos_token_id=8), {}),
    "plamo": (with_controls("<|plamo:eos|>", "<|plamo:fim_prefix|>", "<|plamo:file_separator|>", eos_token_id=6), {}),
    "beam": (with_controls('<rfl:parameter name="', "<|eot|>", "[e~[", "<|ifm|im_end|>", eos_token_id=7), {}),
    "fim": (with_controls("<|code_prefix|>", "<|suffix|>", "<|middle|>", "<|end|>"), {}),
    "phi-3": (with_controls("<|endoftext|>", "<mask>"), {"general.name": "Phi-3-mini"}),
    "modern-bert": (with_controls("[MASK]"), {"general.name": "my-modern-bert"}),
    "nomic": (with_controls("<mask>"), {"general.architecture": "nomic-bert-moe"}),
}
KINDS = {
    "bpe": lambda: bpe("gpt-2"),
    "gemma4": letter_bpe,
    "spm": lambda: _keys("llama", _SPECIAL | _BYTES | _normal(p for p in pieces("▁") if not set(p) & set("<>"))),
    "wordpiece": wordpiece,
    "unigram": lambda: unigram(precompiled_charsmap=charsmap(), add_space_prefix=True, remove_extra_whitespaces=True),
    "unigram-spaces": lambda: unigram(add_space_prefix=True, add_bos_token=True, bos_token_id=1),
    "unigram-plain": unigram,
    "rwkv": rwkv,
    "plamo2": lambda: _keys("plamo2", _SPECIAL | _BYTES | _normal(pieces(" ")), add_bos_token=True),
}
KINDS |= {
    "plamo3": lambda: KINDS["plamo2"]() | {"model": "plamo3"},
    "whitespace": lambda: bpe("whitespace") | {"normalizer.lowercase": True},
    "hybriddna": lambda: dna("N"),
}


def _with_flints_roles():
    keys = bpe("flint")
    return keys | {"tokens": [*keys["tokens"][:-3], "<|user|>", "<|observation|>", "<|assistant|>"]}


def _with_plamos_tags():
    texts = ["a", "aa", "aaa", " a", "a ", "  ", "\n\n\na", "a<", "<|plamo:", ":a", "|>a", ">>", "|", "|>"]
    return _keys("plamo3", _SPECIAL | _BYTES | _normal(texts))


_DNA = "<dna>_</dna>_AC_ACCA_CAACCA_acca_ A C_ AC CA A_\t_ _N_GT_x_é_\n"
# Vocabularies, with the fragments of text that only they treat specially.
OWN_TEXTS = {
    "dna": (lambda: dna("A"), _DNA),
    "untagged-dna": (lambda: dna("N"), _DNA + "_AC_ACCA_ A C_ AC CA A" * 3),
    "plamo3": (_with_plamos_tags, "<|plamo:_|>_a_aa_ _\n\n_>>_\uee00_\ufeff_\x1c_" + "ab" * 31),
    "nemotron": (lambda: bpe("nemotron-3.5-embed"), "[_<_\u200c_a_ "),
    "k2-horizon": (lambda: bpe("k2-horizon"), "\u200c_\u200d_\u0301_a_ _7_'s"),
    "flint": (_with_flints_roles, "<|user|>_<|assistant|>_a"),
}
