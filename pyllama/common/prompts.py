"""The tokens of prompts that are not chats."""

from pyllama.core.tokenizer import Vocab
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.errors import UnsupportedError


def raw_prompt(vocab: Vocab, text: str | bytes) -> list[int]:
    """Control tokens in the text count as such. BOS comes once, if the model wants it or there is nothing else."""
    tokens = vocab.tokenize(text, add_special=False, parse_special=True)
    needs_bos = (vocab.add_bos or not tokens) and vocab.bos >= 0 and tokens[:1] != [vocab.bos]
    return [vocab.bos] * needs_bos + tokens


def infill_prompt(vocab: Vocab, prefix: str, suffix: str, *, suffix_first: bool = False) -> list[int]:
    """Asks a code model for what lies between two texts."""
    before, after, middle = (vocab.roles.tokens[role] for role in ("fim_pre", "fim_suf", "fim_mid"))
    if NO_TOKEN in (before, after, middle):
        raise UnsupportedError("a suffix needs fill-in-the-middle tokens, which this model does not have")
    parts = [[marker, *vocab.tokenize(text, False, False)] for marker, text in ((before, prefix), (after, suffix))]
    first, second = reversed(parts) if suffix_first else parts
    return [vocab.bos] * vocab.add_bos + first + second + [middle]
