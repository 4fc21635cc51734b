"""Writes the cases of a JSON Schema as rules of Lark. llguidance itself compiles only strings and remainders."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from pyllama.core.grammar.any_order import Members, any_order
from pyllama.core.grammar.json_escapes import CHARACTER, NAME_CHARACTER, escaped, escaped_regex, spellings
from pyllama.core.grammar.lark_rules import ANYTHING, Production, Rules, either, one_line_mark, quoted
from pyllama.core.grammar.productive import productive
from pyllama.core.grammar.schema_cases import MAX_LENGTH, Case, Cases, Nodes
from pyllama.core.grammar.schema_nodes import MAX_ITEMS
from pyllama.core.grammar.schema_numbers import number_literal
from pyllama.core.grammar.schema_patterns import pattern_terminal
from pyllama.core.grammar.text_grammar import GRAMMAR, TextGrammar
from pyllama.errors import GrammarError

__all__ = ["MemberSyntax", "Production", "SchemaWriter"]

MAX_COUNTING_RULES = 10_000  # that count the properties of one object
MAX_RESPELLED = 2048  # characters of an enum; the values of a longer one have only their usual spellings
MAX_NAME_KINDS = 256  # sets of an object's `patternProperties` that one name can match

# Bounded, so that a model cannot write it for ever. It is part of each mark, as the lexer never goes back.
_SPACE = r"[ \t]{0,8}((\r?\n){1,2}[ \t]{0,128})?"
_QUOTE = quoted('"')
# A name has one spelling, or it could pass for another. Patterns see names as written, so those have no escapes.
_PLAIN_NAME = r'/[^"\\\x00-\x1f\x85\u2028\u2029\ufeff]*/'
_ANY_NAME = r'/([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u000[0-7bef]|\\u001[0-9a-f])*/'


class MemberSyntax(NamedTuple):
    """How the properties of an object are written."""

    separator: str
    any_name: str  # a terminal's expression for the names that are not listed
    plain_name: str  # and for those of them that are written as they are
    spelled: Callable[[str], str]
    member: Callable[[str, Nodes], list[Production]]  # from an expression for the name, and the value's schemas
    literal: Callable[[str], str] = quoted  # a terminal's expression for a listed name, once it is spelled


class SchemaWriter:
    """Collects productions, which `finish` adds to `rules`, less those that no text can complete.

    JSON is on one line, with properties in the schema's order. A comma or a colon has one space after it, or perhaps
    none if `may_be_compact`. If `generous`, it is as a model may write it: compact or indented, with escapes and
    numbers in their other spellings, and with properties in any order.
    """

    def __init__(self, rules: Rules, cases: Cases, generous: bool = False, may_be_compact: bool = False) -> None:
        self._rules, self._cases = rules, cases
        self._generous, self._may_be_compact = generous, may_be_compact
        self._parametric: set[str] = set()
        self._quorums: dict[str, tuple[list[str], int]] = {}  # empty rules, each usable if so many of those rules are
        self._productions: dict[str, list[Production]] = {}
        self._names: dict[Hashable, str] = {}
        self._unwritten: list[tuple[str, Callable[[], list[Production]]]] = []
        self._grammars: dict[tuple[TextGrammar, bool], str] = {}
        self._cause = ""  # why the last case that turned out empty is so
        self._comma, self._colon = self.mark(","), self.mark(":")
        self._json = MemberSyntax(self._comma, _ANY_NAME, _PLAIN_NAME, escaped, self._json_member)
        if generous:
            self._json = self._json._replace(
                any_name=rules.terminal(f"/{NAME_CHARACTER}*/"), spelled=str, literal=spellings
            )

    def mark(self, mark: str) -> str:
        """The terminal for a bracket, a comma or a colon, with the white space that may be on its inner sides."""
        if not self._generous:
            return one_line_mark(mark, self._may_be_compact)
        space = self._rules.terminal(f"/{_SPACE}/")
        return self._rules.terminal(f"{space * (mark not in '[{(')} {quoted(mark)} {space * (mark not in ']})')}")

    def value(self, nodes: Nodes) -> str:
        """The rule for the JSON that all of the nodes allow."""
        nodes = self._cases.followed(nodes)
        return self._later(tuple(map(id, nodes)), lambda: self.alternatives(self._cases.of(nodes)))

    def rule(self, productions: list[Production]) -> str:
        self._productions[name := self._rules.reserve()] = productions
        return name

    def finish(self, start: str) -> str:
        """Define the rules, and return `start`. Raises GrammarError if no value fits it."""
        while self._unwritten:
            self._cases.deadline.check()
            name, write = self._unwritten.pop()
            self._productions[name] = write()
        kept = productive(self._productions, self._quorums)
        if start not in kept:
            raise GrammarError(f"the JSON Schema cannot be used: no value fits it{self._cause}")
        for name, productions in kept.items():
            written = (" ".join(s for s in each if s and s not in self._quorums) or '""' for each in productions)
            self._rules.define(name, " | ".join(written), name in self._parametric)
        return start

    def alternatives(self, cases: list[Case]) -> list[Production]:
        """The JSON of any of the cases."""
        values = [value for case in cases for value in case.constants or ()]
        if self._generous and sum(len(str(value)) for value in values) > MAX_RESPELLED:
            constants = list(
                dict.fromkeys(quoted(json.dumps(v, ensure_ascii=only)) for v in values for only in (False, True))
            )
        else:
            constants = list(map(self._literal, values))
        productions = [[self._rules.terminal(" | ".join(constants))]] if constants else []
        for case in cases:
            if case.constants is None:
                productions += [[term] for term in self._terms(case)]
        return productions

    def _literal(self, value: str | float | None) -> str:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return number_literal(value, self._generous)
        if isinstance(value, str) and self._generous:
            return _in_quotes(spellings(value))
        return quoted(json.dumps(value, ensure_ascii=False))

    def _later(self, key: Hashable, write: Callable[[], list[Production]]) -> str:
        if key not in self._names:
            self._names[key] = self.rule([])
            self._unwritten.append((self._names[key], write))
        return self._names[key]

    def _terms(self, case: Case) -> list[str]:
        if case.type in ("array", "object"):
            write = self._array if case.type == "array" else self._object
            return [self._later((case.type, *map(id, case.nodes)), partial(write, case))]
        if case.type == "string":
            return [self._string(each) for each in self.strings([case])]
        if case.type == "number":
            return self._numbers(case)
        return ['"null"'] if case.type == "null" else ['"true"', '"false"']

    def _string(self, case: Case) -> str:
        if grammar := _recursive_grammar(case):
            return self._rules.rule(f"{_QUOTE} {self._grammar(grammar, is_json=True)} {_QUOTE}")
        parts = [self._grammar(each, is_json=True) for each in case.all(GRAMMAR)]
        if not self._generous and not parts:
            return self._rules.rule(case.json_string())
        try:
            parts += [f"/{escaped_regex(pattern_terminal(each)[1:-1])}/" for each in dict.fromkeys(case.all("pattern"))]
        except GrammarError as error:
            if not parts:  # it is still enforced, with only the escapes that JSON requires
                return self._rules.rule(case.json_string())
            self._cases.left_out.add(case.place, f"the 'pattern' cannot be enforced beside {GRAMMAR!r}: {error}")
        low, high = case.limits("Length")
        if low or high is not None or not parts:
            count = f"{{{low},{'' if high is None else min(high, MAX_LENGTH)}}}"
            parts.append('""' if high == 0 else self._rules.terminal(f"/{CHARACTER}/") + count)
        return self._rules.terminal(_in_quotes(f"({' & '.join(map(self._rules.terminal, parts))})"))

    def raw_grammar(self, case: Case) -> str | None:
        """The rule for a string without quotes or escapes, if it has a recursive `x-grammar`, and otherwise None.

        Any other grammar is part of `case.text()`. The rule's lexemes are single characters, so markup can follow it.
        """
        return self._grammar(grammar, is_json=False) if (grammar := _recursive_grammar(case)) else None

    def _grammar(self, grammar: TextGrammar, is_json: bool) -> str:
        if (grammar, is_json) not in self._grammars:
            self._grammars[grammar, is_json] = grammar.term(self._rules, is_json)
        return self._grammars[grammar, is_json]

    def _numbers(self, case: Case) -> list[str]:
        numbers = case.numbers()._replace(generous=self._generous)
        try:
            terms = numbers.terms(self._rules)
        except GrammarError as error:
            self._cases.left_out.add(case.place, f"'multipleOf' cannot be enforced: {error}")
            without = tuple({k: v for k, v in node.items() if k != "multipleOf"} for node in case.nodes)
            return self._numbers(case._replace(nodes=without))
        if not terms:
            self._cause = f": no number meets the minimum, maximum and multipleOf at {case.place}"
        return terms

    def strings(self, cases: list[Case]) -> Iterator[Case]:
        """The cases of strings that are not empty, less any pattern that has to be left out."""
        for case in cases:
            if case.type != "string":
                continue
            self._cases.deadline.check()
            if case.has_no_string():
                self._cause = f": no string meets the lengths and patterns at {case.place}"
            elif (grammar := _recursive_grammar(case)) and (case.text() != ANYTHING or case.all(GRAMMAR)[1:]):
                self._cases.left_out.add(
                    case.place, f"other keywords cannot be enforced beside a recursive {GRAMMAR!r}"
                )
                yield Case("string", ({GRAMMAR: grammar},))
            elif problem := case.string_problem():
                if not (at := max((at + 1 for at, node in enumerate(case.nodes) if "pattern" in node), default=0)):
                    raise GrammarError(f"the JSON Schema cannot be used at {case.place}: {problem}")
                self._cases.left_out.add(case.place, "the 'pattern' or 'format' is too complex beside the rest")
                rest = {key: value for key, value in case.nodes[at - 1].items() if key != "pattern"}
                yield from self.strings([case._replace(nodes=(*case.nodes[: at - 1], rest, *case.nodes[at:]))])
            else:
                yield case

    def _array(self, case: Case) -> list[Production]:
        low, high = case.limits("Items")
        high = None if high is None else min(high, MAX_ITEMS)
        count = max(map(len, case.all("prefixItems")), default=0)
        count = count if high is None else min(count, high)
        rest = self._repeated(self.value(case.item(count)), self._comma, count, low, high)
        for at in reversed(range(count)):
            rest = [[self._comma * (at > 0), self.value(case.item(at)), self.rule(rest)]] + [[]] * (at >= low)
        return [[self.mark("["), *each, self.mark("]")] for each in rest]

    def _repeated(self, item: str, separator: str, count: int, low: int, high: int | None) -> list[Production]:
        """Items that follow `count` others, and bring their number to between `low` and `high`."""
        productions: list[Production] = [[]] if count >= low else []
        least, most = max(low - count, 1), None if high is None else high - count
        if most is None or least <= most:
            more = "" if most == 1 else f"({separator} {item}){{{least - 1},{'' if most is None else most - 1}}}"
            productions.append([separator * (count > 0), item, more])
        return productions

    def _object(self, case: Case) -> list[Production]:
        return [[self.mark("{"), self.members(case, self._json), self.mark("}")]]

    def _json_member(self, name: str, nodes: Nodes) -> list[Production]:
        key = _in_quotes(name) if name[0] == '"' else self._rules.terminal(_in_quotes(name))
        return [[key, self._colon, self.value(nodes)]]

    def members(self, case: Case, syntax: MemberSyntax) -> str:
        """The rule for an object's properties. If their order is kept, any that are not listed come last."""
        allowed = self._cases.names(case)
        required = dict.fromkeys(chain(*case.all("required")))
        names = list(dict.fromkeys(chain(*case.all("properties"), required, *(c.constants or () for c in allowed))))
        members = [syntax.member(syntax.literal(syntax.spelled(n)), self._cases.member(case, n)) for n in names]
        unlisted = [
            production
            for expression, nodes in self._unlisted(case, names, [c for c in allowed if not c.constants], syntax)
            for production in syntax.member(expression, nodes)
        ]
        other = self.rule(unlisted)
        low, high = case.limits("Properties")
        high = None if high is None or (not unlisted and high >= len(names)) else min(high, MAX_ITEMS)
        is_ordered = not self._generous or not names
        if is_ordered and (len(names) - len(required)) * min(len(names), max(low, high or 0)) > 2 * MAX_COUNTING_RULES:
            self._cases.left_out.add(case.place, "'minProperties' or 'maxProperties' has too many properties to count")
            low, high = 0, None
        # A model may give a name twice, so those that are not listed count as one, unless it is lenient.
        min_listed = low - 1
        if unlisted and min_listed > len(names):
            self._cases.left_out.add(
                case.place, "'minProperties' cannot be enforced, as a model may give one name twice"
            )
        if self._cases.left_out.lenient:
            min_listed = 0
        if not is_ordered:
            rules = {name: self.rule(member) for name, member in zip(names, members, strict=True)}
            needed = [rules.pop(name) for name in required]
            return self._in_any_order(needed, list(rules.values()), other if unlisted else None, low, high, syntax)

        start = self.rule([])
        states = {0: start}  # the rule for the rest, by how many properties have been written
        for name, member in zip(names, members, strict=True):
            self._cases.deadline.check()
            after: dict[int, str] = defaultdict(lambda: self.rule([]))
            for count, rule in states.items():
                if high is None or count < high:
                    following = after[min(count + 1, max(low, 1)) if high is None else count + 1]
                    self._productions[rule] += [[syntax.separator * (count > 0), *each, following] for each in member]
                if name not in required:
                    self._productions[rule].append([after[count]])
            states = after
        for count, rule in states.items():
            if count >= min_listed:
                self._productions[rule] = self._repeated(other, syntax.separator, count, low, high)
        return start

    def _in_any_order(
        self,
        required: list[str],
        optional: list[str],
        other: str | None,
        low: int,
        high: int | None,
        syntax: MemberSyntax,
    ) -> str:
        low, high = max(low - len(required), 0), None if high is None else high - len(required)
        if high is not None and high < low:
            return self.rule([])
        more = self.rule([]) if other else ""
        if other:
            self._productions[more] = [[syntax.separator, other], [more, syntax.separator, other]]
        is_lenient = self._cases.left_out.lenient
        members = Members(required, optional, other, more, low, high, counts_repeats=is_lenient)
        productions, rules = any_order(members, syntax.separator, self._rules.reserve)
        self._productions |= rules
        self._parametric |= rules.keys()
        needs = [self._quorum(required, len(required))] if required else []
        if low:
            needs.append(self._quorum([*optional, *([other] * (low if is_lenient else 1) if other else [])], low))
        return self.rule([[*needs, *each] for each in productions])

    def _quorum(self, rules: list[str], count: int) -> str:
        self._quorums[name := self._rules.reserve()] = rules, count
        return name

    def _unlisted(
        self, case: Case, names: list[str], allowed: list[Case], syntax: MemberSyntax
    ) -> Iterator[tuple[str, Nodes]]:
        """For each kind of name that is not listed, a terminal's expression and the schemas of its value."""
        patterns = list(dict.fromkeys(chain(*case.all("patternProperties"))))
        if not (texts := [each.text() for each in self.strings(allowed)]):
            return
        is_free = not patterns and ANYTHING in texts
        base = syntax.any_name if is_free else f"{syntax.plain_name} & {either(texts)}"
        base += f" & ~{either(syntax.literal(syntax.spelled(name)) for name in names)}" if names else ""
        if not is_free and self._is_empty(base):
            return
        if (kinds := self._name_kinds(base, patterns)) is None:
            self._cases.left_out.add(case.place, "'patternProperties' cannot be enforced, as too many of them overlap")
            yield f"({base})", ()
        for text, matched in kinds or ():
            if self._cases.of(nodes := case.member(None, matched)):
                yield f"({text})", nodes

    def _name_kinds(self, names: str, patterns: list[str]) -> list[tuple[str, list[str]]] | None:
        """Divide names by the patterns that they match. None if that makes too many kinds."""
        kinds: list[tuple[str, list[str]]] = [(names, [])]
        terms = list(map(pattern_terminal, patterns))
        for at, (pattern, term) in enumerate(zip(patterns, terms, strict=True)):
            overlaps = at > 0 and not self._is_empty(f"{term} & {either(terms[:at])}")
            divided = []
            for text, matched in kinds:
                if (matched and not overlaps) or self._is_empty(f"{text} & {term}"):
                    divided.append((text, matched))
                else:
                    divided.append((f"{text if overlaps else names} & {term}", [*matched, pattern]))
                    divided += [] if self._is_empty(rest := f"{text} & ~{term}") else [(rest, matched)]
            if len(kinds := divided) > MAX_NAME_KINDS:
                return None
        return kinds

    def _is_empty(self, expression: str) -> bool:
        return self._cases.terminal(expression).is_empty()


def _recursive_grammar(case: Case) -> TextGrammar | None:
    return next((grammar for grammar in case.all(GRAMMAR) if grammar.regex is None), None)


def _in_quotes(expression: str) -> str:
    """`expression` is one literal, or else does not begin as one."""
    return f'"\\"{expression[1:-1]}\\""' if expression[0] == '"' else f"{_QUOTE} {expression} {_QUOTE}"
