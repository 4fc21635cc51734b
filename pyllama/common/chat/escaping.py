"""Tells a template's own control tokens from those that are spelled in what it was given."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.common.chat.request import Conversation
from pyllama.core.tokenizer.special import Attr
from pyllama.core.tokenizer.vocab import Fragment, Vocab
from pyllama.errors import ArgumentError, TemplateError

_PRIVATE_USE = range(0xF0000, 0x110000)
_TAG = re.compile(r"[<\[][\w/:]{2,40}[>\]]")
_STARTS: WeakKeyDictionary[Vocab, str] = WeakKeyDictionary()


class Rendered(NamedTuple):
    text: str
    fragments: list[Fragment]


def trusted(vocab: Vocab, text: str) -> Rendered:
    return Rendered(text, vocab.split_special(text, True))


def guarded(vocab: Vocab, source: str, chat: Conversation, render: Callable[[Conversation], str]) -> Rendered:
    """Render the prompt so that only the template, and no message, can write control tokens.

    A template can join or cut strings, and so make a token that none of them held. So each character of the input that
    could begin one has a stand-in while the tokens are cut out. A template can also act on such characters, so the
    prompt without stand-ins is preferred if it has the same control tokens.
    """
    parts = (chat.messages, chat.tools, chat.variables)
    given = "\n".join(_strings(list(parts)))
    # Tags such as </think> stay, if the template may be looking for them.
    known = "|".join(re.escape(tag) for tag in set(_TAG.findall(source)) if not vocab.control_texts_in(tag))
    starts = re.compile(f"(?!{known or '(?!)'})(?:{_starts(vocab)})")
    if not (letters := sorted(set(starts.findall(given)))):
        return trusted(vocab, render(chat))
    masks = dict(zip(letters, _unused(given + source), strict=False))
    masked = Conversation(*(_mapped(part, lambda text: starts.sub(lambda m: masks[m[0]], text)) for part in parts))
    text, fragments = trusted(vocab, render(masked))
    with suppress(TemplateError):
        true = trusted(vocab, render(chat))
        if _controls(vocab, true.fragments) == _controls(vocab, fragments):
            return true
    # tojson and Python's repr may have escaped a stand-in.
    letter_of = {s: letter for letter, mask in masks.items() for s in (mask, json.dumps(mask)[1:-1], ascii(mask)[1:-1])}
    stand_ins = re.compile("|".join(map(re.escape, letter_of)))
    restore = partial(stand_ins.sub, lambda match: letter_of[match[0]])
    pieces = [vocab.split_special(restore(f), False) if isinstance(f, str) else [f] for f in fragments]
    return Rendered(restore(text), [fragment for piece in pieces for fragment in piece])


def is_control(vocab: Vocab, fragment: Fragment) -> bool:
    return isinstance(fragment, int) and not vocab.piece(fragment, False)


def _controls(vocab: Vocab, fragments: list[Fragment]) -> list[Fragment]:
    return [fragment for fragment in fragments if is_control(vocab, fragment)]


def _starts(vocab: Vocab) -> str:
    """A pattern for the first character of a control token: any bracket, but a letter only with the rest after it."""
    if vocab not in _STARTS:
        texts = [vocab.texts[token] for token in np.flatnonzero(vocab.attrs & (Attr.CONTROL | Attr.UNKNOWN)).tolist()]
        options = {re.escape(t[0]) + ("" if t[0] in "<[" else f"(?={re.escape(t[1:])})") for t in texts if t}
        _STARTS[vocab] = "|".join(sorted(options)) or "(?!)"
    return _STARTS[vocab]


def _unused(text: str) -> Iterator[str]:
    taken = set(text)
    for mask in map(chr, _PRIVATE_USE):
        if mask not in taken:
            yield mask
    raise ArgumentError("the messages hold every private-use character, so control tokens cannot be kept out of them")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
