"""Regular expressions for text as it is spelled inside a JSON string, with the escapes that writers of JSON use."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from pyllama.core.grammar.guidance import Terminal
from pyllama.core.grammar.lark_rules import quoted
from pyllama.core.grammar.regex_parts import Part, literal, regex_parts
from pyllama.errors import GrammarError
from pyllama.owner import owned_cache

MAX_CLASSES = 512  # in a regular expression; each is compiled on its own
MAX_ESCAPED = 1 << 16  # characters

_MUST_ESCAPE = r'"\\\x00-\x1f'
_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# Of ASCII, only these are ever escaped. Were a letter to be, a property's name could pass for another.
_ESCAPED = "".join(map(chr, range(32))) + "\"\\/<>&'\x7f"
_HEX = "[0-9a-f]"
_PAIR = rf"d[89ab]{_HEX}{{2}}(?-i:\\u)d[c-f]{_HEX}{{2}}"
_WIDE = f"00[89a-f]{_HEX}|0[1-9a-f]{_HEX}{{2}}|[1-9abcef]{_HEX}{{3}}|d[0-7]{_HEX}{{2}}|{_PAIR}"
_RARE = r"\s\ufeff"  # which `.` and `\S` may leave out of all that is not ASCII
_COMMON_WIDE = (
    f"008[0-46-9a-f]|00[9b-f]{_HEX}|00a[1-9a-f]|0[1-9a-f]{_HEX}{{2}}|1[0-57-9a-f]{_HEX}{{2}}|20(0[b-f]|2[0-7]|5[0-9a-e])"
    f"|20[1346-9a-f]{_HEX}|2[1-9a-f]{_HEX}{{2}}|300[1-9a-f]|30[1-9a-f]{_HEX}|3[1-9a-f]{_HEX}{{2}}|[4-9abce]{_HEX}{{3}}"
    f"|d[0-7]{_HEX}{{2}}|f[0-9a-df]{_HEX}{{2}}|fe[0-9a-e]{_HEX}|{_PAIR}"
)
_LITERAL = re.compile(r"([^.])|\\([^\w<>])|\\[xu]\{([0-9a-fA-F]{1,5})\}|\\[xu]([0-9a-fA-F]{2,4})")
_NOT_ESCAPED = rf'[^{_MUST_ESCAPE}]|\\["\\\/bfnrt]'

CHARACTER = rf"({_NOT_ESCAPED}|\\u(?i:00[0-7]{_HEX}|{_WIDE}))"
NAME_CHARACTER = rf"({_NOT_ESCAPED}|\\u(?i:00[01]{_HEX}|002[267f]|003[ce]|005c|007f|{_WIDE}))"


def escaped(text: str) -> str:
    """The usual spelling of a text, without the quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def spellings(text: str) -> str:
    """A terminal's expression for the spellings of a text, without the quotes."""
    if text.isascii() and not any(character in _ESCAPED for character in text):
        return quoted(text)
    return f"/{''.join(map(_character, text))}/"


@owned_cache(256)
def escaped_regex(regex: str) -> str:
    """The regular expression for the spellings of what another matches. Both are as between Lark's slashes."""
    parts = list(regex_parts(regex))
    require_few_classes(parts)
    texts = [_one_of(text, "i" in flags, "s" in flags) if kind == "character" else text for kind, text, flags in parts]
    if sum(map(len, texts)) > MAX_ESCAPED:
        raise GrammarError(f"with JSON's escapes it has more than {MAX_ESCAPED} characters")
    return "".join(texts)


def require_few_classes(parts: Iterable[Part]) -> None:
    if len({part for part in parts if part.kind == "character" and not _literal_of(part.text)}) > MAX_CLASSES:
        raise GrammarError(f"it has more than {MAX_CLASSES} different character classes")


def _literal_of(atom: str) -> str | None:
    """The character, if a part plainly stands for just one."""
    found = _LITERAL.fullmatch(atom)
    return found and (found[1] or found[2] or chr(int(found[3] or found[4], 16)))


def _character(character: str, ignores_case: bool = False) -> str:
    if character.isascii() and character not in _ESCAPED:
        return literal(character)
    return _group([] if re.match(f"[{_MUST_ESCAPE}]", character) else [literal(character)], character, ignores_case)


@lru_cache(4096)
def _one_of(atom: str, ignores_case: bool, has_dotall: bool) -> str:
    """The spellings of a part that matches one character. llguidance is asked which, as only it knows its syntax."""
    if character := _literal_of(atom):
        return _character(character, ignores_case)
    if atom == ".":
        atom = r"[\s\S]" if has_dotall else r"[^\n]"
    term = f"/{atom}/{'i' * ignores_case}"
    characters = "".join(filter(Terminal(term).matches, _ESCAPED))
    is_wide = Terminal(rf"/[^\x00-\x7f{_RARE}]/ & ~{term}").is_empty()
    if not characters and not is_wide:
        return atom
    others = [f"[{atom}&&[^{_MUST_ESCAPE}]]", *[rf"(?-i:\\u)(?i:{_COMMON_WIDE})"] * is_wide]
    return _group(others, characters, ignores_case)


def _group(others: list[str], characters: str, ignores_case: bool) -> str:
    """A choice of the `others` and the escapes of the characters."""
    escapes = [rf"\\{_SHORT[each]}" for each in characters if each in _SHORT]
    for character in characters:
        codes = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        escapes.append("".join(r"\\u" + re.sub("[a-f]", lambda d: f"[{d[0]}{d[0].upper()}]", code) for code in codes))
    if ignores_case and escapes:
        escapes = [f"(?-i:{'|'.join(escapes)})"]
    return f"({'|'.join(others + escapes)})"
