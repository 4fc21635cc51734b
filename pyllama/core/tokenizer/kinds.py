"""The kinds of vocabulary, by their tokenizer.ggml.model name, and what each assumes where the file is silent."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyllama.core.tokenizer.bpe import Bpe
from pyllama.core.tokenizer.encoder import KEY, Encoder, Tokens
from pyllama.core.tokenizer.pretokenizers import find_pre_tokenizer
from pyllama.core.tokenizer.spm import Spm
from pyllama.core.tokenizer.wordpiece import WordPiece
from pyllama.errors import UnsupportedError
from pyllama.ggml.metadata import Metadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kind:
    encoder: Callable[[Metadata, Tokens], Encoder]
    roles: Mapping[str, int]
    add_bos: bool = False
    add_eos: bool = False
    add_sep: bool = False
    space_prefix: bool = False
    clean_spaces: bool = False
    frame: tuple[tuple[str, ...], tuple[str, ...]] | None = (
        None  # roles around a text, whatever add_bos and add_eos say
    )


_KINDS = {
    "llama": Kind(Spm, {"unk": 0, "bos": 1, "eos": 2}, add_bos=True, space_prefix=True),
    "bert": Kind(
        WordPiece,
        {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
        add_bos=True,
        add_sep=True,
        clean_spaces=True,
        frame=(("bos",), ("sep",)),
    ),
}


def find_kind(metadata: Metadata) -> Kind:
    name = metadata.string(f"{KEY}.model")
    if name == "gpt2":
        return _bpe_kind(metadata.string(f"{KEY}.pre", ""))
    if name not in _KINDS:
        raise UnsupportedError(f"the tokenizer {name!r} is not supported; those that are: gpt2, {', '.join(_KINDS)}")
    return _KINDS[name]


def _bpe_kind(name: str) -> Kind:
    if not name:
        log.warning("the file names no pre-tokenizer, so the default is used; replies may be worse for it")
    pre = find_pre_tokenizer(name or "default")
    return Kind(
        lambda metadata, tokens: Bpe(tokens.ids, metadata.strings(f"{KEY}.merges"), pre),
        {"bos": 11, "eos": 11},
        add_bos=pre.add_bos,
        clean_spaces=pre.clean_spaces,
    )
