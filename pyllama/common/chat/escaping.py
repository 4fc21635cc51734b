"""Tells a template's own control tokens from those that are spelled in what it was given."""

import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.common.chat.request import Conversation
from pyllama.common.chat.templates import acts_on
from pyllama.core.tokenizer.special import Attr
from pyllama.core.tokenizer.vocab import Fragment, Vocab
from pyllama.errors import ArgumentError, TemplateError
from pyllama.lru import LruCache

_PRIVATE_USE = range(0xF0000, 0x110000)
_PRIVATE = re.compile(f"[{chr(_PRIVATE_USE[0])}-{chr(_PRIVATE_USE[-1])}]")
_TAG = re.compile(r"[<\[][\w/:]{2,40}[>\]]")
_PATTERNS: "WeakKeyDictionary[Vocab, LruCache[str, _Patterns]]" = WeakKeyDictionary()
_LOCK = threading.Lock()


class Rendered(NamedTuple):
    text: str
    fragments: list[Fragment]


def trusted(vocab: Vocab, text: str) -> Rendered:
    return Rendered(text, vocab.split_special(text, True))


def guarded(vocab: Vocab, source: str, chat: Conversation, render: Callable[[Conversation], str]) -> Rendered:
    """Render the prompt so that only the template, and no message, can write control tokens.

    A template can join or cut strings, and so make a token that none of them held. So each character of the input that
    could begin one has a stand-in while the tokens are cut out. A template can also act on such characters, so the
    prompt without stand-ins is preferred if it has the same control tokens. Only such a template is rendered twice.
    """
    parts: tuple[Any, ...] = (chat.messages, chat.tools, chat.variables)
    of_parts, (known, starts) = [set(_strings([part])) for part in parts], _patterns(vocab, source)
    strings = set().union(*of_parts)
    if not (risky := list(filter(starts.search, strings))):
        return trusted(vocab, render(chat))
    given = "\n".join(risky)
    unused = _unused("".join([one for one in (*strings, source) if not one.isascii()]))
    masks = dict(zip(sorted(set(starts.findall(given))), unused, strict=False))
    changes = {one: starts.sub(lambda match: masks[match[0]], one) for one in risky}
    masked = Conversation(
        *(part if own.isdisjoint(risky) else _mapped(part, changes) for part, own in zip(parts, of_parts, strict=True))
    )
    text, fragments = trusted(vocab, render(masked))
    # tojson and Python's repr may have escaped a stand-in.
    letter_of = {s: letter for letter, one in masks.items() for s in (one, json.dumps(one)[1:-1], ascii(one)[1:-1])}

    stand_ins = re.compile("|".join(map(re.escape, letter_of)))
    restore = partial(stand_ins.sub, lambda match: letter_of[match[0]])

    def has_letters(pattern: str) -> bool:
        return not masks.keys().isdisjoint(known.sub("", pattern))

    with suppress(TemplateError):
        true = trusted(vocab, render(chat) if acts_on(source, given, has_letters) else restore(text))
        if _controls(vocab, true.fragments) == _controls(vocab, fragments):
            return true
    pieces = [
        vocab.split_special(restore(f), False) if isinstance(f, str) and stand_ins.search(f) else [f] for f in fragments
    ]
    return Rendered(restore(text), [fragment for piece in pieces for fragment in piece])


def is_control(vocab: Vocab, fragment: Fragment) -> bool:
    return isinstance(fragment, int) and not vocab.piece(fragment, False)


def _controls(vocab: Vocab, fragments: list[Fragment]) -> list[Fragment]:
    controls = {fragment for fragment in set(fragments) if is_control(vocab, fragment)}
    return [fragment for fragment in fragments if fragment in controls]


class _Patterns(NamedTuple):
    known: re.Pattern[str]  # tags such as </think>, which stay since the template may be looking for them
    starts: re.Pattern[str]  # a control token's first character: any bracket, but a letter only with the rest after it


def _patterns(vocab: Vocab, source: str) -> _Patterns:
    def make() -> _Patterns:
        tags = sorted(set(_TAG.findall(source)))
        known = "|".join(re.escape(tag) for tag in tags if not vocab.control_texts_in(tag)) or "(?!)"
        texts = [vocab.texts[token] for token in np.flatnonzero(vocab.attrs & (Attr.CONTROL | Attr.UNKNOWN)).tolist()]
        options = {re.escape(t[0]) + ("" if t[0] in "<[" else f"(?={re.escape(t[1:])})") for t in texts if t}
        letters = re.escape("".join(sorted({text[0] for text in texts if text})))
        # A search is many times quicker if its pattern begins with a set of characters.
        starts = f"[{letters}](?<=(?!{known})(?:{'|'.join(sorted(options))}))" if letters else "(?!)"
        return _Patterns(re.compile(known), re.compile(starts))

    with _LOCK:
        return _PATTERNS.setdefault(vocab, LruCache(16)).get_or_make(source, make)


def _unused(text: str) -> Iterator[str]:
    taken = set(_PRIVATE.findall(text))
    for mask in map(chr, _PRIVATE_USE):
        if mask not in taken:
            yield mask
    raise ArgumentError("the messages hold every private-use character, so control tokens cannot be kept out of them")


def _strings(values: list[Any]) -> list[str]:
    """Those at any depth, keys too. The list is used up."""
    strings = []
    for value in values:
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict):
            strings += value
            values += value.values()
        elif isinstance(value, list):
            values += value
    return strings


def _mapped(value: Any, changes: dict[str, str]) -> Any:
    if isinstance(value, str):
        return changes.get(value, value)
    if isinstance(value, dict):
        return {changes.get(key, key): _mapped(item, changes) for key, item in value.items()}
    return [_mapped(item, changes) for item in value] if isinstance(value, list) else value
