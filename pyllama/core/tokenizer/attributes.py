"""Each token's attributes. A file has only types, so llama.cpp finds the rest from texts and from the model's name."""

from collections.abc import Mapping

import numpy as np

from pyllama.core.tokenizer.encoder import KEY
from pyllama.core.tokenizer.special import TOKEN_TYPES, Attr, Roles
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array

SPECIAL = Attr.CONTROL | Attr.UNKNOWN | Attr.USER_DEFINED  # cut out of text before it is encoded

_MASK_TAKES_SPACE = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "nomic-bert-moe", "jina-bert-v3")


def find_attributes(metadata: Metadata, types: Array, texts: list[str], ids: Mapping[str, int], roles: Roles) -> Array:
    attrs: Array = np.array(TOKEN_TYPES)[np.where((types > 0) & (types < len(TOKEN_TYPES)), types, 0)]
    attrs[list(roles.found_by_text)] |= Attr.CONTROL
    attrs[[token for token in np.flatnonzero(attrs & Attr.CONTROL).tolist() if "unused" in texts[token]]] |= Attr.UNUSED
    attrs[list(roles.markers)] = Attr.USER_DEFINED
    attrs[list(roles.ordinary)] = Attr.NORMAL
    _mark_by_model(metadata, attrs, ids)
    for side, attr in (("lstrip", Attr.LSTRIP), ("rstrip", Attr.RSTRIP)):
        listed = metadata.numbers(f"{KEY}.{side}_token_ids", np.zeros(0, int))
        if listed.dtype.kind not in "iu" or np.any((listed < 0) | (listed >= len(attrs))):
            raise ModelFileError(f"{KEY}.{side}_token_ids must list tokens of the vocabulary")
        attrs[listed] |= attr
    return attrs


def _mark_by_model(metadata: Metadata, attrs: Array, ids: Mapping[str, int]) -> None:
    def named(*texts: str) -> list[int]:
        return [ids[text] for text in texts if text in ids]

    name = str(metadata.get("general.name", "")).lower()
    if any(str(metadata.get(key)) in _MASK_TAKES_SPACE for key in (f"{KEY}.pre", "general.architecture")):
        attrs[named("<mask>")] |= Attr.LSTRIP
    elif "phi-3" in name or "phi3" in name:
        attrs[attrs & SPECIAL != 0] |= Attr.RSTRIP
        attrs[named("<unk>", "<s>", "<|endoftext|>")] &= ~int(Attr.RSTRIP)
    elif "modern-bert" in name:
        attrs[named("[MASK]")] |= Attr.LSTRIP
