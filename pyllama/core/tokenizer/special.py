"""Token attributes, and the tokens that have a role. Older files leave some roles to be found by their text."""

import logging
from collections.abc import Mapping, Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array

log = logging.getLogger(__name__)

NO_TOKEN = -1


class Attr(IntFlag):
    UNDEFINED = 0
    UNKNOWN = 1
    UNUSED = 2
    NORMAL = 4
    CONTROL = 8
    USER_DEFINED = 16
    BYTE = 32
    LSTRIP = 128  # takes the white space before it
    RSTRIP = 256


# By the number in tokenizer.ggml.token_type.
TOKEN_TYPES = (Attr.UNDEFINED, Attr.NORMAL, Attr.UNKNOWN, Attr.CONTROL, Attr.USER_DEFINED, Attr.UNUSED, Attr.BYTE)

_END_OF_TURN = (
    "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <end_of_utterance> <EOT> _<EOT> [EOT] <｜end▁of▁sentence｜> "
    "<|endoftext|> <|end_of_text|>"
)
_OTHER_EOG_TEXTS = (
    "<|eom_id|> </s> <eos> [EOS] <|return|> <|call|> <|calls|> <|flush|> <turn|> <|tool_response> <|eot|> [e~[ "
    "<|ifm|im_end|>"
)
KNOWN_EOG_TEXTS = f"{_END_OF_TURN} {_OTHER_EOG_TEXTS}".split()
# The vocabularies with one of these have "</s>" for HTML: Gemma 4's, PLaMo's and Beam's.
_BESIDE_PLAIN_END_TAG = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')
# Harmony's markers are shown in output, so that it can be parsed. Where it has its own EOG, <|end|> is one too.
_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")
_OWN_EOG_TEXTS = (("<|return|>", "<|flush|>"), ("<|call|>", "<|calls|>"))  # one of each

# Each role: the stems of its keys, and the texts that give it away.
_ROLES = {
    "bos": ("bos", ""),
    "eos": ("eos", ""),
    "unk": ("unknown", ""),
    "sep": ("seperator", ""),  # sic
    "pad": ("padding", ""),
    "mask": ("mask", ""),
    "eot": ("eot", _END_OF_TURN),
    "eom": ("eom", "<|eom_id|>"),
    "fim_pre": (
        "fim_pre prefix",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
        "<|plamo:fim_prefix|>",
    ),
    "fim_suf": (
        "fim_suf suffix",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
        "<|plamo:fim_suffix|>",
    ),
    "fim_mid": (
        "fim_mid middle",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|> "
        "<|plamo:fim_middle|>",
    ),
    "fim_pad": ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    "fim_rep": ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "fim_sep": ("fim_sep", "<|file_sep|> <|plamo:file_separator|>"),
}


class Roles(NamedTuple):
    tokens: dict[str, int]  # NO_TOKEN for a role that none has
    eog: frozenset[int]  # the tokens that end generation
    found_by_text: frozenset[int]  # control tokens, whatever type the file gave them
    markers: frozenset[int]  # shown like user-defined tokens, but no message may bring one in
    ordinary: frozenset[int]  # they only look like EOG tokens


def listed_tokens(metadata: Metadata, name: str, n_tokens: int) -> list[int]:
    """The ids under an optional key. One outside the vocabulary is never generated, so it is dropped."""
    if (key := f"tokenizer.ggml.{name}") not in metadata:
        return []
    if (listed := metadata.numbers(key)).size and listed.dtype.kind not in "iu":
        raise ModelFileError(f"{key} must list token ids, but is {listed!r:.60}")
    return [token for token in listed.tolist() if 0 <= token < n_tokens]


def find_roles(
    metadata: Metadata, ids: Mapping[str, int], n_tokens: int, defaults: Mapping[str, int], eog_texts: Sequence[str]
) -> Roles:
    tokens = {}
    by_text = {ids[text] for text in (*KNOWN_EOG_TEXTS, *eog_texts) if text in ids}
    eog = set(by_text)
    for role, (stems, texts) in _ROLES.items():
        token = default if (default := defaults.get(role, NO_TOKEN)) < n_tokens else NO_TOKEN
        for key in (f"tokenizer.ggml.{stem}_token_id" for stem in stems.split()):
            if key in metadata and 0 <= metadata.integer(key) < n_tokens:
                token = metadata.integer(key)
            elif key in metadata:
                log.warning("%s is %d, which is not in the vocabulary", key, metadata[key])
        if token == NO_TOKEN:
            token = next((ids[text] for text in texts.split() if text in ids), NO_TOKEN)
            by_text.add(token)
        tokens[role] = token
    eog.update(tokens[role] for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
    for key in ("eog_token_ids", "eos_token_ids"):  # the second is Ollama's
        eog.update(listed_tokens(metadata, key, n_tokens))
    markers = {ids[text] for text in _MARKERS if text in ids}
    if "<|end|>" in ids and all(any(text in ids for text in either) for either in _OWN_EOG_TEXTS):
        markers.add(ids["<|end|>"])
        eog.remove(ids["<|end|>"])
    ordinary = {ids["</s>"]} if "</s>" in ids and any(text in ids for text in _BESIDE_PLAIN_END_TAG) else set()
    return Roles(tokens, *(frozenset(found - {NO_TOKEN}) for found in (eog - ordinary, by_text, markers, ordinary)))


SPECIAL = Attr.CONTROL | Attr.UNKNOWN | Attr.USER_DEFINED  # cut out of text before it is encoded

_MASK_TAKES_SPACE = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert", "nomic-bert-moe", "jina-bert-v3")


def find_attributes(metadata: Metadata, types: Array, texts: list[str], ids: Mapping[str, int], roles: Roles) -> Array:
    """Each token's attributes. A file has only types, so llama.cpp finds the rest from texts and the model's name."""
    attrs: Array = np.array(TOKEN_TYPES)[np.where((types > 0) & (types < len(TOKEN_TYPES)), types, 0)]
    attrs[list(roles.found_by_text)] |= Attr.CONTROL
    attrs[[token for token in np.flatnonzero(attrs & Attr.CONTROL).tolist() if "unused" in texts[token]]] |= Attr.UNUSED
    attrs[list(roles.markers)] = Attr.USER_DEFINED
    attrs[list(roles.ordinary)] = Attr.NORMAL
    _mark_by_model(metadata, attrs, ids)
    for side, attr in (("lstrip", Attr.LSTRIP), ("rstrip", Attr.RSTRIP)):
        listed = metadata.numbers(f"tokenizer.ggml.{side}_token_ids", np.zeros(0, int))
        if listed.dtype.kind not in "iu" or np.any((listed < 0) | (listed >= len(attrs))):
            raise ModelFileError(f"tokenizer.ggml.{side}_token_ids must list tokens of the vocabulary")
        attrs[listed] |= attr
    return attrs


def _mark_by_model(metadata: Metadata, attrs: Array, ids: Mapping[str, int]) -> None:
    def named(*texts: str) -> list[int]:
        return [ids[text] for text in texts if text in ids]

    name = str(metadata.get("general.name", "")).lower()
    if any(str(metadata.get(key)) in _MASK_TAKES_SPACE for key in ("tokenizer.ggml.pre", "general.architecture")):
        attrs[named("<mask>")] |= Attr.LSTRIP
    elif "phi-3" in name or "phi3" in name:
        attrs[attrs & SPECIAL != 0] |= Attr.RSTRIP
        attrs[named("<unk>", "<s>", "<|endoftext|>")] &= ~int(Attr.RSTRIP)
    elif "modern-bert" in name:
        attrs[named("[MASK]")] |= Attr.LSTRIP
