"""Prompts that are not chats: a text, tokens, both mixed, or a list of any of those."""

from collections.abc import Callable
from typing import Any

from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors

from .errors import invalid
from .service import MAX_JOBS

PromptField = str | list[Any]


def prompt_string(given: Any, place: str) -> Any:
    """The text of a prompt that is an object. Any other prompt is returned as it is."""
    if isinstance(given, dict) and not isinstance(given := given.get("prompt_string"), str):
        raise invalid(f"{place}.prompt_string", "should be a text")
    return given


def several(given: PromptField, field: str) -> list[PromptField]:
    """Split a field into its prompts. As in llama.cpp, a list with any token in it is one prompt."""
    if isinstance(given, str) or any(type(item) is int for item in given):
        return [given]
    if not 1 <= len(given) <= 2 * MAX_JOBS:
        raise invalid(field, f"the list must have 1 to {2 * MAX_JOBS} items, but has {len(given)}")
    for at, item in enumerate(given):
        if not isinstance(item, str | list):
            raise invalid(f"{field}[{at}]", "should be a text or a list of tokens")
    return given


def tokens_of(
    vocab: Vocab, prompt: PromptField, field: str, opening: Callable[[str], list[int]], parse_special: bool = True
) -> list[int]:
    """Tokenize a prompt. `opening` tokenizes a text that comes first, and so decides on BOS."""
    tokens: list[int] = []
    with field_errors(field):
        for at, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
            if isinstance(part, str):
                tokens += vocab.tokenize(part, False, parse_special) if at else opening(part)
            elif type(part) is int:
                tokens.append(vocab.checked(part))
            else:
                raise invalid(field, f"an item should be a text or a token, not {part!r:.40}")
    return tokens
