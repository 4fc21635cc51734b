"""The prompt that asks a code model for what lies between two texts."""

from pyllama.core.tokenizer import Vocab
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.errors import UnsupportedError


def infill_prompt(vocab: Vocab, prefix: str, suffix: str, *, suffix_first: bool = False) -> list[int]:
    before, after, middle = (vocab.roles.tokens[role] for role in ("fim_pre", "fim_suf", "fim_mid"))
    if NO_TOKEN in (before, after, middle):
        raise UnsupportedError("a suffix needs fill-in-the-middle tokens, which this model does not have")
    parts = [[marker, *vocab.tokenize(text, False, False)] for marker, text in ((before, prefix), (after, suffix))]
    first, second = reversed(parts) if suffix_first else parts
    return [vocab.bos] * vocab.add_bos + first + second + [middle]
