"""The grammar of tool calls in the syntax that a description gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from pyllama.common.chat.lark import NAME_CHARACTERS, SOME_SPACES, SPACES, Lark, spelled
from pyllama.common.chat.syntax.description import ARGUMENTS_KEYS, CALL_TYPE, CallKeys, Syntax, as_json
from pyllama.common.chat.syntax.markup import NAME, SPACE, is_tag, units, words
from pyllama.core.grammar.lark_rules import either, one_line_mark, quoted
from pyllama.core.grammar.schema import json_rule

if TYPE_CHECKING:
    from pyllama.core.grammar.schema_cases import Cases

_ID = r'/"[a-zA-Z0-9_.:-]{1,64}"|[0-9]{1,9}/'
_QUOTE = quoted('"')


def arguments_rule(lark: Lark, syntax: Syntax, cases: "Cases") -> str:
    """The rule for one function's arguments."""
    if not syntax.members:
        return json_rule(lark, cases, generous=True)
    from pyllama.common.chat.member_grammar import members_rule  # slow to import

    return members_rule(lark, syntax.members, cases)


def triggers(syntax: Syntax, endings: Sequence[str] | None) -> list[tuple[str, str]]:
    """Divide each way into calls where a call becomes certain: after a first tag, or else after the function's name.

    A tag that also is one of the `endings` is not enough. With none given, as in reasoning, no tag is.
    """
    found = []
    for entry in syntax.entries:
        first = words(entry)[0]
        if endings is None or not is_tag(first.text):
            found += [(head, "") for head in syntax.named_heads(entry)]
        else:
            end = len(entry) if first.text in endings else first.start + len(first.text)
            found.append((entry[:end], entry[end:] + "{" * bool(syntax.keys)))
    return found


class CallGrammar:
    """Rules for calls to functions, given the rule for each one's arguments, and `others` for any other function's."""

    def __init__(self, lark: Lark, syntax: Syntax, arguments: Mapping[str, str], others: str, parallel: bool) -> None:
        self._lark, self._syntax, self._arguments, self._parallel = lark, syntax, arguments, parallel
        self._named = {quoted(name): rule for name, rule in arguments.items()}  # by an expression for the name
        if others:
            self._named[lark.terminal(f"{NAME_CHARACTERS} & ~{either(self._named)}")] = others
        self._body = cache(self._body_rule)
        needed, self._optional = syntax.ends
        self._needed, self._closers = lark.markup(needed), (*self._optional, *units(syntax.closing))
        self._brace = "{" * bool(syntax.keys)

    def at_start(self) -> str:
        """Calls that are a section of their own."""
        return self._lark.rule(f"{self._call(self._syntax.opening)} {self._rest()}")

    def after_marker(self) -> str:
        """Calls with no text before them."""
        firsts = [self._from(entry + self._brace) for entry in self._syntax.entries]
        return self._lark.rule(f"{either(firsts)} {self._rest()}")

    def after_text(self, text: str, ways: Sequence[tuple[str, str]], then: Callable[[str], str] | None = None) -> str:
        """Calls after a text that holds none of the `triggers`. `then` gives what may follow, from this rule's name."""
        lark, firsts = self._lark, []
        for trigger, rest in ways:
            if NAME in trigger:
                names = self._arguments
                firsts += [f"{lark.until(text, trigger, {NAME: quoted(n)})} {self._after_name(n)}" for n in names]
            else:
                firsts.append(f"{lark.until(text, trigger)} {self._from(rest, trigger)}")
        name = lark.reserve()
        lark.define(name, f"{either(firsts)} {self._rest(then(name) if then else '')}")
        return name

    def unmarked(self) -> str:
        """Calls with no marker. Each one's head is a single lexeme, as free text may begin in the same way."""
        lark, syntax = self._lark, self._syntax
        calls = [
            f"{lark.terminal(f'{SOME_SPACES} {head}')} {self._after_name(name, True)}"
            for name in self._arguments
            for head in unmarked_heads(syntax, [name], SOME_SPACES)
        ]
        return lark.rule(f"{either(calls)} {self._rest()}")

    def _after_name(self, name: str, has_middle: bool = False) -> str:
        lark, syntax, arguments = self._lark, self._syntax, self._arguments[name]
        if keys := syntax.keys:
            rest = self._members(keys, keys.order[keys.order.index(keys.name) + 1 :], arguments)
            return lark.rule(f"{rest} {lark.markup('}')} {self._needed}")
        middle = "" if has_middle else lark.markup(syntax.middle, NAME)
        return lark.rule(f"{middle} {lark.gap * (not syntax.members)} {arguments} {self._needed}")

    def as_json(self) -> str:
        """A call with no marker in JSON's own lexemes, so that an answer in JSON can begin as it does."""
        if not (keys := self._syntax.keys):
            return self.unmarked()
        mark = partial(one_line_mark, may_be_compact=True)
        name, key = (f"{quoted(as_json(field))} {mark(':')}" for field in (keys.name, keys.arguments))
        calls = (f"{quoted(as_json(each))} {mark(',')} {key} {rule}" for each, rule in self._arguments.items())
        call = self._lark.rule(f"{mark('{')} {name} {either(calls)} {mark('}')}")
        more = f"({mark(',')} {call})*" * self._parallel
        return f"{mark('[')} {call} {more} {mark(']')}" if self._syntax.opening.strip(SPACE) == "[" else call

    def _rest(self, text: str = "") -> str:
        """What follows a first call: any others, the closing, and perhaps `text`."""
        lark, syntax = self._lark, self._syntax
        is_joined = bool((syntax.separator + syntax.closing).strip(SPACE))  # or else text can lead to the next call
        later = [self._call(syntax.separator), *(self._from(entry + self._brace) for entry in syntax.entries[1:])]
        more = f"({self._some(self._optional)} {either(later)})*" if self._parallel and (is_joined or not text) else ""
        stopped = f"{self._some(self._closers)} {lark.gap}"
        return f"{more} {either([stopped, ' '.join([*map(lark.markup, self._closers), text])]) if text else stopped}"

    def _some(self, markups: Sequence[str]) -> str:
        """The first few of the markups, or none."""
        return f"({self._lark.markup(markups[0])} {self._some(markups[1:])})?" if markups else ""

    def _call(self, lead: str) -> str:
        return either(self._from(lead + start + self._brace, "", middles) for start, middles in self._syntax.heads)

    def _from(self, start: str, previous: str = "", middles: tuple[str, ...] | None = None) -> str:
        """A call, from markup that ends where its name or its object's first key begins."""
        has_gap = not self._syntax.keys and words(previous + start + NAME)[-1].has_gap
        body = self._body(middles or (self._syntax.middle,))
        return f"{self._lark.markup(start, previous)} {self._lark.gap * has_gap} {body} {self._needed}"

    def _body_rule(self, middles: tuple[str, ...]) -> str:
        lark, syntax, calls = self._lark, self._syntax, self._named.items()
        if not (keys := syntax.keys):
            options = either(lark.markup(middle, NAME) or quoted("") for middle in middles)
            middle = lark.rule(f"{options} {lark.gap * (not syntax.members)}")
            return lark.rule(either(f"{name} {middle} {arguments}" for name, arguments in calls))
        first = min(map(keys.order.index, (keys.name, keys.arguments)))
        ids = [f"({self._key(key)} {lark.terminal(_ID)} {lark.markup(',')})?" for key in keys.order[:first]]
        bodies = [
            self._members(keys, keys.order[first:], rule, lark.terminal(f"{_QUOTE} {name} {_QUOTE}"))
            for name, rule in calls
        ]
        kind = "" if "type" in keys.order else f"({lark.markup(CALL_TYPE)})?"
        return lark.rule(f"{kind} {' '.join(ids)} {self._key(keys.order[first])} {either(bodies)} {lark.markup('}')}")

    def _members(self, keys: CallKeys, order: Sequence[str], arguments: str, name: str = "") -> str:
        """An object's members, each after a comma. With `name`, the first is only its value."""
        terms: list[str] = []
        for key in order:
            head = "" if name and not terms else self._lark.rule(f"{self._lark.markup(',')} {self._key(key, keys)}")
            value = {keys.name: name, keys.arguments: arguments}.get(key)
            terms.append(f"{head} {value}" if value else f"({head} {self._lark.terminal(_ID)})?")
        return " ".join(terms)

    def _key(self, key: str, keys: CallKeys | None = None) -> str:
        names = dict.fromkeys([key, *ARGUMENTS_KEYS] if keys and key == keys.arguments else [key])
        return self._lark.rule(f"{either(self._lark.markup(f'{as_json(name)}:') for name in names)} {self._lark.gap}")


def unmarked_heads(syntax: Syntax, names: Collection[str], space: str = SPACES) -> list[str]:
    """Terminals' expressions for how a call with no marker begins, up to where it is certain."""
    heads = [head + syntax.middle for head in syntax.named_heads(syntax.opening + syntax.start) if NAME in head]
    # If only white space follows a name, it has to be the template's, or any sentence could be a call.
    return [f"{spelled(head, space, names)} {quoted(syntax.middle) * syntax.middle.isspace()}" for head in heads]
