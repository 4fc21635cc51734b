"""The tokens of prompts that are not chats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pyllama.common.generation.prompt import MARKER, PromptItem, prompt_of
from pyllama.core.model import Model
from pyllama.core.tokenizer import Vocab
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.core.tokenizer.vocab import join_texts
from pyllama.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.vision.chunk import ImageChunk


def raw_prompt(model: Model, text: str | bytes) -> list[int]:
    """Tokenize a text with its control tokens. BOS comes once, if the model wants it or there is nothing else.

    An encoder's input is a whole text, so it also gets any EOS that the vocabulary adds.
    """
    vocab = model.vocab
    tokens = vocab.tokenize(text, add_special=False, parse_special=True)
    if vocab.add_eos and model.architecture.has_encoder and tokens[-1:] != [vocab.eos]:
        tokens.append(vocab.eos)
    needs_bos = (vocab.add_bos or not tokens) and vocab.bos >= 0 and tokens[:1] != [vocab.bos]
    return [vocab.bos] * needs_bos + tokens


def prompt_with_images(vocab: Vocab, text: str, images: Sequence[Sequence[str | ImageChunk]]) -> list[PromptItem]:
    """As `raw_prompt`, with the parts of an image in place of each marker. Without markers the images go first."""
    from pyllama.core.vision.chunk import with_number

    first, *rest = (text if MARKER in text else MARKER * len(images) + text).split(MARKER)
    if len(rest) != len(images):
        raise ArgumentError(f"the prompt has {MARKER} {len(rest)} times, but the number of images is {len(images)}")
    parts: list[str | ImageChunk] = [first]
    for number, (image, after) in enumerate(zip(images, rest, strict=True)):
        parts += [*with_number(image, number), after]
    tokens: list[PromptItem] = []
    for part in join_texts(parts):
        tokens += vocab.tokenize(part, False, True) if isinstance(part, str) else prompt_of([part])
    return [vocab.bos, *tokens] if vocab.add_bos and tokens[:1] != [vocab.bos] else tokens


def infill_markers(vocab: Vocab) -> list[int]:
    """The tokens before the prefix, the suffix and the middle."""
    markers = [vocab.roles.tokens[role] for role in ("fim_pre", "fim_suf", "fim_mid")]
    if NO_TOKEN in markers:
        raise UnsupportedError("a suffix needs fill-in-the-middle tokens, which this model does not have")
    return markers


def infill_tokens(vocab: Vocab, prefix: list[int], suffix: list[int], *, suffix_first: bool = False) -> list[int]:
    """The fill-in-the-middle (FIM) prompt that asks a code model for what lies between two runs of tokens."""
    before, after, middle = infill_markers(vocab)
    parts = [after, *suffix, before, *prefix] if suffix_first else [before, *prefix, after, *suffix]
    return [vocab.bos] * vocab.add_bos + parts + [middle]


def infill_prompt(vocab: Vocab, prefix: str, suffix: str, *, suffix_first: bool = False) -> list[int]:
    """The fill-in-the-middle prompt for two texts, in which control tokens stay text."""
    return infill_tokens(vocab, _plain(vocab, prefix), _plain(vocab, suffix), suffix_first=suffix_first)


def related_files(vocab: Vocab, files: Iterable[tuple[str, str]]) -> list[int]:
    """What goes before an infill prompt, from other files' names and texts. The stand-in names are llama.cpp's."""
    project, separator = vocab.roles.tokens["fim_rep"], vocab.roles.tokens["fim_sep"]

    def heading(name: str) -> list[int]:
        if separator == NO_TOKEN:
            return _plain(vocab, "\n\n--- snippet ---\n\n")
        return [separator, *_plain(vocab, f"{name}\n")]

    tokens = [] if project == NO_TOKEN else [project, *_plain(vocab, "myproject\n")]
    for name, text in files:
        tokens += heading(name) + _plain(vocab, text)
    return tokens if separator == NO_TOKEN else tokens + heading("filename")


def _plain(vocab: Vocab, text: str) -> list[int]:
    return vocab.tokenize(text, add_special=False, parse_special=False)
