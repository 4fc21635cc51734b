"""Regular expressions for text as it is spelled inside a JSON string, with the escapes that writers of JSON use."""

import json
import re
from functools import lru_cache

from pyllama.core.grammar.guidance import Terminal
from pyllama.core.grammar.lark_rules import quoted
from pyllama.core.grammar.regex_parts import literal, regex_parts
from pyllama.errors import GrammarError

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


@lru_cache(256)
def escaped_regex(regex: str) -> str:
    """The regular expression for the spellings of what another matches. Both are as between Lark's slashes."""
    parts = list(regex_parts(regex))
    if len({part for part in parts if part.kind == "character" and len(part.text) > 1}) > MAX_CLASSES:
        raise GrammarError(f"it has more than {MAX_CLASSES} different character classes")
    texts = [_one_of(text, "i" in flags, "s" in flags) if kind == "character" else text for kind, text, flags in parts]
    if sum(map(len, texts)) > MAX_ESCAPED:
        raise GrammarError(f"with JSON's escapes it has more than {MAX_ESCAPED} characters")
    return "".join(texts)


def _character(character: str) -> str:
    plain = literal(character)
    if character.isascii() and character not in _ESCAPED:
        return plain
    return _group([] if re.match(f"[{_MUST_ESCAPE}]", character) else [plain], character)


@lru_cache(4096)
def _one_of(atom: str, ignores_case: bool, has_dotall: bool) -> str:
    """The spellings of a part that matches one character. llguidance is asked which, as only it knows its syntax."""
    if atom == ".":
        atom = r"[\s\S]" if has_dotall else r"[^\n]"
    elif len(atom) == 1:
        return atom if atom.isascii() and atom not in _ESCAPED else _character(atom)
    elif found := re.fullmatch(r"\\x\{([0-9a-f]{1,5})\}", atom):
        return _character(chr(int(found[1], 16)))
    term = f"/{atom}/{'i' * ignores_case}"
    characters = "".join(filter(Terminal(term).matches, _ESCAPED))
    is_wide = Terminal(rf"/[^\x00-\x7f{_RARE}]/ & ~{term}").is_empty()
    if not characters and not is_wide:
        return atom
    return _group([f"[{atom}&&[^{_MUST_ESCAPE}]]"], characters, [_COMMON_WIDE] * is_wide)


def _group(plain: list[str], characters: str, more_codes: list[str] | None = None) -> str:
    codes = [r"(?-i:\\u)".join(each.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()) for each in characters]
    short = "".join(_SHORT.get(each, "") for each in characters)
    escapes = [f"[{short}]"] * bool(short) + [f"u(?i:{'|'.join(codes + (more_codes or []))})"]
    return "(?:" + "|".join([*plain, rf"\\(?-i:{'|'.join(escapes)})"]) + ")"
