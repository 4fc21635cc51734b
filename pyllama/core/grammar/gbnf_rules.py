"""GBNF's rules as Lark's, in the shape that an Earley parser follows fastest.

Such a parser keeps an item for each place where a loop may have begun, so `([a-z]+ " "?)+` or `.* .*` would cost more
with every character. Small rules that hold loops are therefore written out where they are used, and each loop recurses
to the left over all that comes before it. They then share one beginning.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from pyllama.core.grammar.gbnf import Characters, Grammar, Item, Repeat, Rule, TokenTerminal
from pyllama.core.grammar.guidance import MAX_OPTIONAL, MAX_PARTS
from pyllama.errors import GrammarError

_LARGEST_INLINED = 128  # in items; this also bounds the depth of recursion here
_REPEAT_SIZE = MAX_PARTS // MAX_OPTIONAL  # in items, so that a lexeme has no more than a regular expression may
_FEW = 2  # so few copies of a repeat cannot overlap in many ways

Terms = list[str]


def lark_rules(grammar: Grammar, terminal: Callable[[Characters | TokenTerminal], str]) -> list[str]:
    """The lines that define the root, as `r` and its index, and all that it reaches."""
    return _RuleWriter(grammar, terminal).lines()


def lark_lexeme(grammar: Grammar, regex: Callable[[Characters], str]) -> list[str] | None:
    """Lines that define the root, as `R` and its index, as one lexeme. None unless that is possible, and needed.

    It is needed for counts around other repeats, such as `([a-z]+ " "?){1,200}`, which are too large to write out.
    """
    lines: dict[int, str] = {}
    sizes: dict[int | None, int] = {}  # in items, when written out, as llguidance does to a lexeme
    repeating: set[int] = set()
    counting: set[int] = set()

    def term(item: Item) -> str:
        if isinstance(item, Repeat):
            return '""' if item.max == 0 else f"R{item.rule}{{{item.min},{item.max or ''}}}"
        return regex(item) if isinstance(item, Characters) else f"R{item}"

    for index, items in _without_recursion(grammar.rules):
        targets = {target for target in map(_target, items) if target is not None}
        size = sum(sizes.get(_target(item), 1) + _REPEAT_SIZE * isinstance(item, Repeat) for item in items)
        sizes[index] = min(size, MAX_PARTS)
        if (
            any(isinstance(item, TokenTerminal) for item in items)
            or not targets <= lines.keys()
            or sizes[index] == MAX_PARTS
        ):
            continue
        lines[index] = _line(f"R{index}", [list(map(term, sequence)) for sequence in grammar.rules[index]])
        if targets & repeating or any(isinstance(item, Repeat) for item in items) or [] in grammar.rules[index]:
            repeating.add(index)
        if targets & counting or any(_copies(item) > _FEW and _target(item) in repeating for item in items):
            counting.add(index)
    return list(lines.values()) if grammar.root in counting else None


def _line(name: str, body: list[Terms]) -> str:
    return f"{name}: " + " | ".join(" ".join(terms) or '""' for terms in body)


def _target(item: Item) -> int | None:
    return item if isinstance(item, int) else item.rule if isinstance(item, Repeat) else None


def _copies(item: Item) -> int:
    return max(item.min if item.max is None else item.max, 1) if isinstance(item, Repeat) else 1


def _without_recursion(rules: list[Rule]) -> Iterator[tuple[int, list[Item]]]:
    """The rules that reach no recursion, with their items. Each comes after those that it uses."""
    items = [[item for sequence in rule for item in sequence] for rule in rules]
    order = TopologicalSorter({at: {t for t in map(_target, each) if t is not None} for at, each in enumerate(items)})
    with suppress(CycleError):
        order.prepare()  # what does not depend on a cycle still comes out
    while ready := order.get_ready():
        yield from ((index, items[index]) for index in ready)
        order.done(*ready)


def _looping_sizes(rules: list[Rule]) -> dict[int, int]:
    """For each rule that holds a loop and reaches no recursion, its size when written out. If that is small."""
    sizes: dict[int, int] = {}
    for index, items in _without_recursion(rules):
        inner = [0 if (target := _target(item)) is None else sizes.get(target, 0) for item in items]
        size = sum(1 + each * _copies(item) for each, item in zip(inner, items, strict=True))
        loops = any(inner) or any(isinstance(item, Repeat) and item.max is None for item in items)
        if loops and size <= _LARGEST_INLINED:
            sizes[index] = size
    return sizes


class _RuleWriter:
    def __init__(self, grammar: Grammar, terminal: Callable[[Characters | TokenTerminal], str]) -> None:
        self._rules, self._terminal = grammar.rules, terminal
        self._sizes = _looping_sizes(grammar.rules)
        self._seen, self._unwritten = {grammar.root}, [grammar.root]
        self._bodies: dict[str, list[Terms]] = {}

    def lines(self) -> list[str]:
        while self._unwritten:
            index = self._unwritten.pop()
            self._bodies[f"r{index}"] = [self._sequence([], sequence) for sequence in self._rules[index]]
        return [_line(name, body) for name, body in self._bodies.items()]

    def _sequence(self, before: Terms, sequence: list[Item]) -> Terms:
        """Like the methods below, gives the terms that match `before` and then something more.

        Those may add to `before` itself, as a copy for each item would take quadratic time.
        """
        terms = list(before)
        for item in sequence:
            if isinstance(item, int):
                terms = self._rule(terms, item)
            elif isinstance(item, Repeat):
                terms = self._repeat(terms, item)
            else:
                terms.append(self._terminal(item))
        return terms

    def _rule(self, before: Terms, index: int) -> Terms:
        if index not in self._sizes:
            before.append(self._name(index))
            return before
        before = self._joined(before)
        return [self._define([self._sequence(before, sequence) for sequence in self._rules[index]])]

    def _repeat(self, before: Terms, repeat: Repeat) -> Terms:
        index, least, most = repeat.rule, repeat.min, repeat.max
        required = least if most is not None else max(least - 1, 0)
        optional = 0 if most is None else most - least
        if index in self._sizes and self._sizes[index] * _copies(repeat) <= _LARGEST_INLINED:
            before = self._sequence(before, [index] * required)
            for _ in range(optional):
                before = self._joined(before)
                before = [self._define([before, self._rule(before, index)])]
        elif required + optional:
            before.append(f"{self._name(index)}{{{required},{required + optional}}}")
        if most is not None:
            return before
        ways = [before]
        loop = self._define(ways)
        ways.append(self._rule([loop], index))
        return list(ways[1]) if least else [loop]

    def _joined(self, terms: Terms) -> Terms:
        return [self._define([terms])] if len(terms) > 1 else terms

    def _define(self, body: list[Terms]) -> str:
        if len(self._bodies) > MAX_PARTS:
            raise GrammarError(f"the grammar is too large: written out, it has over {MAX_PARTS} rules and repeats")
        name = f"s{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def _name(self, index: int) -> str:
        if index not in self._seen:
            self._seen.add(index)
            self._unwritten.append(index)
        return f"r{index}"
