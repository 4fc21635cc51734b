"""The kinds of vocabulary, by their tokenizer.ggml.model name, and what each assumes where the file is silent."""

import logging
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import NamedTuple

from pyllama.core.tokenizer.bpe import Bpe, WhitespaceBpe
from pyllama.core.tokenizer.encoder import KEY, Encoder, Tokens, raw_bytes
from pyllama.core.tokenizer.pretokenizers import PreTokenizer, find_pre_tokenizer
from pyllama.core.tokenizer.spm import Spm
from pyllama.errors import UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata

log = logging.getLogger(__name__)


class VocabKind(NamedTuple):
    encoder: Callable[[Metadata, Tokens], Encoder]
    roles: Mapping[str, int]
    add_bos: bool = False
    needs_bos: bool = False  # whatever the file says
    add_eos: bool = False
    add_sep: bool = False
    space_prefix: bool = False
    clean_spaces: bool = False
    shows_unused: bool = False  # an unused token detokenizes to its text
    eog_texts: tuple[str, ...] = ()  # of tokens that end generation only here
    # The roles around a text, whatever add_bos and add_eos say.
    frame: tuple[tuple[str, ...], tuple[str, ...]] | None = None


class _NoTokenizer:
    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        pass

    def encode(self, text: str) -> list[int]:
        raise UnsupportedError("the model has no tokenizer, so it takes token ids and not text")

    def piece(self, text: str) -> bytes:
        return b""


def _on_demand(module: str, name: str) -> Callable[..., Encoder]:
    """An encoder's class, imported only by a model that has it."""
    return lambda *args, **options: getattr(import_module(f".{module}", __package__), name)(*args, **options)


WITHOUT_TOKENS = ("none", "no_vocab")
_WITH_PRE_TOKENIZER: dict[str, Callable[..., Encoder]] = {
    "gpt2": Bpe,
    "whitespace": WhitespaceBpe,
    "hybriddna": _on_demand("dna", "HybridDna"),
}
_KINDS = {
    "llama": VocabKind(Spm, {"unk": 0, "bos": 1, "eos": 2}, add_bos=True, space_prefix=True),
    "bert": VocabKind(
        _on_demand("wordpiece", "WordPiece"),
        {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
        add_bos=True,
        add_sep=True,
        clean_spaces=True,
        frame=(("bos",), ("sep",)),
    ),
    "t5": VocabKind(_on_demand("unigram", "Unigram"), {"pad": 0, "eos": 1, "unk": 2}, add_eos=True),
    "rwkv": VocabKind(_on_demand("rwkv", "RwkvEncoder"), {}, frame=((), ()), shows_unused=True),
    "plamo2": VocabKind(_on_demand("plamo", "Plamo"), {"unk": 0, "bos": 1, "eos": 2, "pad": 3}, shows_unused=True),
    "plamo3": VocabKind(_on_demand("plamo", "Plamo3"), {"unk": 0, "bos": 1, "eos": 2, "pad": 3}, shows_unused=True),
    **dict.fromkeys((*WITHOUT_TOKENS, "test"), VocabKind(_NoTokenizer, {})),  # the last is of llama.cpp's test models
}
# The pre-tokenizer, by the CRC-32 of a vocabulary's merges, one a line.
_BY_MERGES = {
    0x29B19601: "command-r",
    0xC7F424A7: "deepseek-coder",
    0x1C8206ED: "deepseek-llm",
    0x075EFC82: "falcon",
    0x49F9CBC7: "gpt-2",
    0x04D9413B: "llama-bpe",
    0x118C67D6: "mpt",  # GPT-NeoX's and OLMo's too
    0xABFD3200: "qwen2",
    0x85361A2D: "refact",
    0xF1DCFAFD: "starcoder",
}


def find_kind(metadata: Metadata) -> VocabKind:
    name = metadata.string(f"{KEY}.model")
    if name == "gemma4":
        return _bpe_kind(Bpe, find_pre_tokenizer(name), {})
    if name in _WITH_PRE_TOKENIZER:
        pre = find_pre_tokenizer(metadata.string(f"{KEY}.pre", "") or _unnamed_pre_tokenizer(metadata))
        return _bpe_kind(_WITH_PRE_TOKENIZER[name], pre, {"bos": 11, "eos": 11} if pre.has_bos else {"eos": 11})
    if name not in _KINDS:
        known = ", ".join([*_WITH_PRE_TOKENIZER, "gemma4", *_KINDS])
        raise UnsupportedError(f"the tokenizer {name!r} is not supported; those that are: {known}")
    return _KINDS[name]


def _unnamed_pre_tokenizer(metadata: Metadata) -> str:
    """Files from before there was a key for it are known by their merges."""
    if name := _BY_MERGES.get(zlib.crc32(raw_bytes("\n".join(metadata.strings(f"{KEY}.merges"))))):
        return name
    log.warning("the file names no pre-tokenizer, so the default is used; replies may be worse for it")
    return "default"


def _bpe_kind(encoder: Callable[..., Encoder], pre: PreTokenizer, roles: Mapping[str, int]) -> VocabKind:
    return VocabKind(
        partial(encoder, pre=pre),
        roles,
        add_bos=pre.add_bos,
        needs_bos=pre.needs_bos,
        add_sep=pre.add_sep,
        clean_spaces=pre.clean_spaces,
        eog_texts=pre.eog_texts,
    )
