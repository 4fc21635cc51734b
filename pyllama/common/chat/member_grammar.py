"""The grammar of a call's arguments where they are written one by one: in tags, or as literals."""

import json
import re

from pyllama.common.chat.lark import ANY_BYTES, Lark, not_starting, spelled, without
from pyllama.common.chat.literals import BARE_KEY
from pyllama.common.chat.syntax.description import PYTHON_QUOTES, PYTHON_WORDS, Members
from pyllama.common.chat.syntax.markup import KEY, SPACE
from pyllama.common.chat.tags import json_openings, objects_of
from pyllama.core.grammar.lark_rules import ANYTHING, either, quoted
from pyllama.core.grammar.schema_cases import Case, Cases, Nodes
from pyllama.core.grammar.schema_writer import MemberSyntax, Production, SchemaWriter

_CONTROLS = r"\x00-\x1f\x85\u2028\u2029\ufeff"
_SURROGATE = r"/\\(u|U0000)[dD][89a-fA-F]/"  # which only JSON's own strings may have, in pairs
_NO_ESCAPES = r"/[^\\]*/"


def members_rule(lark: Lark, members: Members, cases: Cases) -> str:
    """The rule for all the arguments of a function."""
    writer = (_LiteralWriter if members.quotes else _NestedWriter if members.item else _TagWriter)(lark, members, cases)
    return writer.finish(writer.rule([[writer.members(case, writer.arguments)] for case in objects_of(cases)]))


class _ValueWriter(SchemaWriter):
    """Writes values as JSON, and also as the template prints them: as in Python, or with quotes of its own."""

    arguments: MemberSyntax

    def __init__(self, lark: Lark, members: Members, cases: Cases) -> None:
        super().__init__(lark, cases, generous=True)
        self._lark, self._members = lark, members
        self._separator = f"({lark.markup(members.separator)})" if members.separator.strip(SPACE) else ""
        self._quotes = PYTHON_QUOTES if members.prints_repr or members.quotes else ()

    def alternatives(self, cases: list[Case]) -> list[Production]:
        words = [[quoted(word)] for word, value in PYTHON_WORDS.items() if self._cases.fits(json.loads(value), cases)]
        strings = [form for case in self.strings(cases) for form in self._quoted(case)] if self._quotes else []
        return super().alternatives(cases) + words + strings

    def _quoted(self, case: Case) -> list[Production]:
        """A string in other quotes than JSON's, or with line ends as they are."""
        if quotes := self._members.raw_quotes:
            return [[self._lark.exact(quotes[0]), *form] for form in self._bare([case], quotes[1])]
        return [[term] for quote in self._quotes if (term := self._between(quote, case, rf"([^{quote}\\]|\\(?s:.))*"))]

    def _between(self, quote: str, case: Case, shape: str, after: str = "") -> str | None:
        """A string of that shape. Escapes could hide what the schema forbids, unless it only limits the length."""
        if self.raw_grammar(case):
            return None
        text, is_exact = without([_SURROGATE], f"/{shape}/"), False
        if case.text() != ANYTHING:
            is_exact = bool(case.constants or case.regexes() or case.limits("Length")[0] > 1)
            text = f"({text} & {case.text()}{f' & {_NO_ESCAPES}' * is_exact})"
        if is_exact and self._is_empty(text):
            return None
        return self._lark.terminal(f"{quoted(quote)} {text} {quoted(quote)}{after}")

    def _bare(self, cases: list[Case], end: str, barred: tuple[str, ...] = (), key: str = "") -> list[Production]:
        """A string as it is, and `end`, in whose KEY hole is `key`. It cannot begin with any of `barred`."""
        lark, grammars, (head, rest) = self._lark, [self.raw_grammar(case) for case in cases], self._end(end, key)
        closing, lead = head.lstrip(SPACE) or head, head[: len(head) - len(head.lstrip(SPACE))]
        forms = [[term, lark.exact(head), rest] for term in grammars if term]
        if not (texts := [case.text() for case, term in zip(cases, grammars, strict=True) if not term]):
            return forms
        is_free = ANYTHING in texts
        # An entity could hide what the schema forbids.
        hidden = [closing, "&"] if self._members.escapes == "xml" and not is_free else [closing]
        text = without(
            map(quoted, filter(None, [*hidden, self._members.any_end])), ANYTHING if is_free else either(texts)
        )
        text = f"({text} & ~({either(map(quoted, barred))} {ANY_BYTES}))" if barred else text
        if self._members.item:
            text = not_starting(text, [spelled(self._members.start)])
        if not is_free and self._is_empty(text):
            return forms
        if lead and lead != closing:  # which models leave out at times
            text = lark.terminal(text)
            text = f"({text} {quoted(lead)} | ({text} & ~({ANYTHING} {quoted(lead)})))"
        return [*forms, [lark.exact(closing, text), rest]]

    def _end(self, end: str, key: str) -> tuple[str, str]:
        """The text of an argument's end, and a term for the rest of it, if that has a name which is not listed."""
        head, has_key, tail = end.partition(KEY)
        if has_key and key[0] != '"':
            return head, self._lark.terminal(f"{key} {quoted(tail)}")
        return head + (has_key and json.loads(key)) + tail, ""

    def _json_member(self, name: str, nodes: Nodes) -> list[Production]:
        if not self._quotes:
            return super()._json_member(name, nodes)
        return [[self._key(name), self._colon, self.value(nodes)]]

    def _key(self, name: str) -> str:
        """`name` is an expression for it as it is spelled in JSON."""
        lark, quotes, is_listed = self._lark, self._members.raw_quotes, name[0] == '"'
        plain = name if is_listed and "'" not in name else f"({name} & /[^']*/)"
        keys = [lark.terminal(f"{quoted(quote)} {text} {quoted(quote)}") for quote, text in (('"', name), ("'", plain))]
        if self._members.quotes and not (is_listed and not re.fullmatch(BARE_KEY, json.loads(name))):
            keys.append(lark.terminal(name if is_listed else f"{name} & /{BARE_KEY}/"))
        if quotes:
            text = name if is_listed else without([quoted(quotes[1])], f"({name} & {_NO_ESCAPES})")
            keys.append(f"{lark.exact(quotes[0])} {lark.exact(quotes[1], text)}")
        return lark.rule(either(keys))

    def _tag_syntax(self) -> MemberSyntax:
        """For names that are written as they are, up to the first character of the middle."""
        barred = set(self._members.name_ends)
        name = f"/[^{''.join(rf'{chr(92)}x{ord(letter):02x}' for letter in sorted(barred))}{_CONTROLS}]+/"
        name = f"({name} & ~({quoted('/')} {ANY_BYTES}))" if self._members.item else name  # or it is an end

        def checked(text: str) -> str:
            if text and not set(text) & barred:
                return text
            self._cases.left_out.add("#", f"the name {text!r:.80} cannot be written in a tag")
            return ""

        def member(name: str, nodes: Nodes) -> list[Production]:
            return [] if name == quoted("") else self._member(name, nodes)

        return MemberSyntax(self._separator, name, name, checked, member)

    def _head(self, name: str, middles: tuple[str, ...]) -> Production:
        """An argument's start, name and middle, with the white space that the template puts before the value."""
        lark, start = self._lark, self._members.start
        heads = [
            f"{lark.markup(KEY + middle, '<a>', {KEY: name})} {lark.exact(middle[len(middle.rstrip(SPACE)) :])}"
            for middle in middles
        ]
        return [lark.markup(start) if start.strip(SPACE) else lark.gap, either(heads)]

    def _member(self, name: str, nodes: Nodes) -> list[Production]:
        raise NotImplementedError


class _LiteralWriter(_ValueWriter):
    """Arguments such as `city='Oslo', days=2`."""

    def __init__(self, lark: Lark, members: Members, cases: Cases) -> None:
        super().__init__(lark, members, cases)
        bare = self._json._replace(separator=self._separator, member=self._member)
        self.arguments = self._tag_syntax() if members.start else bare

    def _member(self, name: str, nodes: Nodes) -> list[Production]:
        lark, members, value = self._lark, self._members, self.value(nodes)
        if members.followers and members.quotes:
            quote, followers = members.quotes[0], re.escape(members.followers)
            inner = rf"([^{quote}\\]|\\(?s:.)|{quote}[{quote} \t\r\n]*([^{quote}{followers} \t\r\n\\]|\\(?s:.)))*"
            shape, after = rf"{inner}({quote}[{quote} \t\r\n]*)?", f" {lark.gap}"
            loose = [self._between(quote, case, shape, after) for case in self.strings(self._cases.of(nodes))]
            value = self.rule([[value], *([term] for term in loose if term)])
        if members.start:
            head = self._head(name, members.before_json)
        else:
            head = [lark.gap, self._key(name), lark.markup(members.before_text, KEY)]
        return [[*head, lark.gap, value, lark.markup(members.end, "", {KEY: name})]]


class _TagWriter(_ValueWriter):
    """Arguments in tags, where a string is bare and any other value is JSON."""

    def __init__(self, lark: Lark, members: Members, cases: Cases) -> None:
        super().__init__(lark, members, cases)
        self.arguments = self._tag_syntax()

    def _member(self, name: str, nodes: Nodes) -> list[Production]:
        lark, members, options = self._lark, self._members, self._cases.of(nodes)
        strings, others = list(self.strings(options)), [case for case in options if case.type != "string"]
        barred = () if members.is_marked or members.item else tuple(json_openings(options))
        texts = self._bare(strings, members.end, barred + (members.wrapper or ())[:1], name)
        if members.wrapper:
            wrapped = self._bare(strings, members.wrapper[1] + members.end, key=name)
            texts += [[lark.exact(members.wrapper[0]), *form] for form in wrapped]
        forms = [[*self._head(name, (members.before_text,)), *form] for form in texts]
        is_any_text = any(case.text() == ANYTHING and not self.raw_grammar(case) for case in strings)
        if values := self._values([case for case in others if not is_any_text or self._is_never_text(case)]):
            head, rest = self._end(members.end, name)
            end = [lark.exact(head.lstrip(SPACE) or head), rest]
            forms.append([*self._head(name, members.before_json), self.rule(values), lark.gap, *end])
        return forms

    def _values(self, cases: list[Case]) -> list[Production]:
        return self.alternatives(cases) if cases else []

    def _is_never_text(self, case: Case) -> bool:
        """Whether its values need a form of their own, even beside strings that may be any text."""
        return self._members.is_marked or (bool(self._members.item) and case.type in ("array", "object"))


class _NestedWriter(_TagWriter):
    """Arguments in tags, whose arrays and objects are in tags too."""

    def mark(self, mark: str) -> str:
        return ""

    def value(self, nodes: Nodes) -> str:
        """The rule for an array's item."""
        nodes = self._cases.followed(nodes)
        return self._later(tuple(map(id, nodes)), lambda: self._member(quoted(self._members.item), nodes))

    def _object(self, case: Case) -> list[Production]:
        return [[self.members(case, self.arguments)]]

    def _values(self, cases: list[Case]) -> list[Production]:
        return super()._values(cases) + [[]] * self._cases.fits(None, cases)  # null is written as nothing
