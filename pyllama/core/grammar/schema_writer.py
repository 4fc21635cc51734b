"""Writes the cases of a JSON Schema as rules of Lark. llguidance itself compiles only strings and remainders."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from pyllama.core.grammar.guidance import complaint
from pyllama.core.grammar.lark_rules import ANYTHING, Rules, either, json_term, quoted
from pyllama.core.grammar.schema_cases import MAX_LENGTH, Case, Cases, Nodes
from pyllama.core.grammar.schema_nodes import MAX_ITEMS, Node
from pyllama.core.grammar.schema_numbers import number_literal
from pyllama.core.grammar.schema_patterns import pattern_terminal, whole_match
from pyllama.errors import GrammarError

Production = list[str]  # the symbols of one alternative of a rule

MAX_COUNTING_RULES = 10_000  # that count the properties of one object
MAX_NAME_KINDS = 256  # sets of an object's `patternProperties` that one name can match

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


class SchemaWriter:
    """Collects productions, which `finish` adds to `rules`, less those that no text can complete.

    A comma or a colon has one space after it, or perhaps none if `may_be_compact`.
    """

    def __init__(self, rules: Rules, cases: Cases, may_be_compact: bool = False) -> None:
        self._rules, self._cases = rules, cases
        self._productions: dict[str, list[Production]] = {}
        self._names: dict[Hashable, str] = {}
        self._unwritten: list[tuple[str, Callable[[], list[Production]]]] = []
        self._strings: dict[str, str | None] = {}
        self._cause = ""  # why the last case that turned out empty is so
        self._comma, self._colon = (rules.terminal(f"/{mark} {'?' * may_be_compact}/") for mark in ",:")
        self._json = MemberSyntax(self._comma, _ANY_NAME, _PLAIN_NAME, _escaped, self._json_member)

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
        kept = _productive(self._productions)
        if start not in kept:
            raise GrammarError(f"the JSON Schema cannot be used: no value fits it{self._cause}")
        for name, productions in kept.items():
            self._rules.define(name, " | ".join(" ".join(each).strip() or '""' for each in productions))
        return start

    def alternatives(self, cases: list[Case]) -> list[Production]:
        """The JSON of any of the cases."""
        constants = [_literal(value) for case in cases for value in case.constants or ()]
        productions = [[self._rules.terminal(" | ".join(constants))]] if constants else []
        for case in cases:
            if case.constants is None:
                productions += [[term] for term in self._terms(case)]
        return productions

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
            return [self._rules.rule(json_term(_string_schema(each))) for each in self.strings([case])]
        if case.type == "number":
            return self._numbers(case)
        return ['"null"'] if case.type == "null" else ['"true"', '"false"']

    def _numbers(self, case: Case) -> list[str]:
        numbers = case.numbers()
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
            if problem := self._string_problem(case):
                if "Unsatisfiable" in problem:
                    self._cause = f": no string meets the lengths and patterns at {case.place}"
                    continue
                if not (at := max((at + 1 for at, node in enumerate(case.nodes) if "pattern" in node), default=0)):
                    raise GrammarError(f"the JSON Schema cannot be used at {case.place}: {problem}")
                self._cases.left_out.add(case.place, "the 'pattern' or 'format' is too complex beside the rest")
                rest = {key: value for key, value in case.nodes[at - 1].items() if key != "pattern"}
                yield from self.strings([case._replace(nodes=(*case.nodes[: at - 1], rest, *case.nodes[at:]))])
            else:
                yield case

    def _string_problem(self, case: Case) -> str | None:
        if not case.all("pattern") and not case.all("minLength"):
            return None
        if (term := json_term(_string_schema(case))) not in self._strings:
            self._cases.deadline.check()
            found = complaint(f"start: {term}")
            self._strings[term] = found[1] if found else None
        return self._strings[term]

    def _array(self, case: Case) -> list[Production]:
        low, high = case.limits("Items")
        high = None if high is None else min(high, MAX_ITEMS)
        count = max(map(len, case.all("prefixItems")), default=0)
        count = count if high is None else min(count, high)
        rest = self._repeated(self.value(case.item(count)), self._comma, count, low, high)
        for at in reversed(range(count)):
            rest = [[self._comma * (at > 0), self.value(case.item(at)), self.rule(rest)]] + [[]] * (at >= low)
        return [['"["', *each, '"]"'] for each in rest]

    def _repeated(self, item: str, separator: str, count: int, low: int, high: int | None) -> list[Production]:
        """Items that follow `count` others, and bring their number to between `low` and `high`."""
        productions: list[Production] = [[]] if count >= low else []
        least, most = max(low - count, 1), None if high is None else high - count
        if most is None or least <= most:
            more = "" if most == 1 else f"({separator} {item}){{{least - 1},{'' if most is None else most - 1}}}"
            productions.append([separator * (count > 0), item, more])
        return productions

    def _object(self, case: Case) -> list[Production]:
        return [['"{"', self.members(case, self._json), '"}"']]

    def _json_member(self, name: str, nodes: Nodes) -> list[Production]:
        key = f'"\\"{name[1:-1]}\\""' if name[0] == '"' else self._rules.terminal(f'"\\"" {name} "\\""')
        return [[key, self._colon, self.value(nodes)]]

    def members(self, case: Case, syntax: MemberSyntax) -> str:
        """The rule for an object's properties: the listed ones in their order, and then any others."""
        allowed = self._cases.names(case)
        required = dict.fromkeys(chain(*case.all("required")))
        names = list(dict.fromkeys(chain(*case.all("properties"), required, *(c.constants or () for c in allowed))))
        members = [syntax.member(quoted(syntax.spelled(name)), self._cases.member(case, name)) for name in names]
        unlisted = [
            production
            for expression, nodes in self._unlisted(case, names, [c for c in allowed if not c.constants], syntax)
            for production in syntax.member(expression, nodes)
        ]
        other = self.rule(unlisted)
        low, high = case.limits("Properties")
        high = None if high is None or (not unlisted and high >= len(names)) else min(high, MAX_ITEMS)
        if (len(names) - len(required)) * min(len(names), max(low, high or 0)) > 2 * MAX_COUNTING_RULES:
            self._cases.left_out.add(case.place, "'minProperties' or 'maxProperties' has too many properties to count")
            low, high = 0, None
        # A model may give a name twice, so those that are not listed count as one.
        min_listed = low - 1
        if unlisted and min_listed > len(names):
            self._cases.left_out.add(
                case.place, "'minProperties' cannot be enforced, as a model may give one name twice"
            )
            min_listed = 0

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

    def _unlisted(
        self, case: Case, names: list[str], allowed: list[Case], syntax: MemberSyntax
    ) -> Iterator[tuple[str, Nodes]]:
        """For each kind of name that is not listed, a terminal's expression and the schemas of its value."""
        patterns = list(dict.fromkeys(chain(*case.all("patternProperties"))))
        if not (texts := [each.text() for each in self.strings(allowed)]):
            return
        is_free = not patterns and ANYTHING in texts
        base = syntax.any_name if is_free else f"{syntax.plain_name} & {either(texts)}"
        base += f" & ~{either(quoted(syntax.spelled(name)) for name in names)}" if names else ""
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


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _literal(value: str | float | None) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return number_literal(value)
    return quoted(json.dumps(value, ensure_ascii=False))


def _string_schema(case: Case) -> Node:
    low, high = case.limits("Length")
    schema: Node = {"type": "string"} | ({"minLength": low} if low else {})
    schema |= {} if high is None else {"maxLength": min(high, MAX_LENGTH)}
    patterns = [{"pattern": f"^{whole_match(pattern)}$"} for pattern in dict.fromkeys(case.all("pattern"))]
    return schema | ({"allOf": patterns} if patterns else {})


def _productive(grammar: dict[str, list[Production]]) -> dict[str, list[Production]]:
    """The rules and productions that some text completes. Any other would lead a model to a dead end."""
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ready, done = [], set()
    for name, productions in grammar.items():
        for production in productions:
            needs = {symbol for symbol in production if symbol in grammar}
            ready += [] if needs else [name]
            for need in needs:
                waiting[need].append((name, needs))
    while ready:
        done.add(name := ready.pop())
        for user, needs in waiting.pop(name, ()):
            needs.discard(name)
            ready += [] if needs else [user]
    return {
        name: [each for each in productions if all(symbol in done or symbol not in grammar for symbol in each)]
        for name, productions in grammar.items()
        if name in done
    }
