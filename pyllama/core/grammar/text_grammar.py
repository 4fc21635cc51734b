"""The grammar of a string's text: a schema's `x-grammar`, which is how a custom tool's input is described.

Its own terminals cannot be kept. llguidance's lexer is greedy and never goes back, so in JSON `/.*/` would take the
backslash of the `\\n` that ends it. The whole grammar becomes one lexeme if it is regular, and otherwise each character
is one.
"""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pyllama.core.grammar.guidance import MAX_OPTIONAL, MAX_PATTERN, complaint, require_short
from pyllama.core.grammar.json_escapes import escaped_regex, require_few_classes
from pyllama.core.grammar.lark_reader import START, CharacterRules, Item, read_lark, read_regex
from pyllama.core.grammar.lark_rules import Rules
from pyllama.core.grammar.productive import productive
from pyllama.core.grammar.regex_parts import regex_parts
from pyllama.core.grammar.schema_patterns import MAX_NESTING
from pyllama.errors import GrammarError
from pyllama.owner import owned_cache

GRAMMAR = "x-grammar"

MAX_CHARACTERS = 4096  # that differ; llguidance compares each new lexeme with all the others

_READERS = {"lark": read_lark, "regex": read_regex}


class TextGrammar:
    """A checked grammar. `regex` is the whole of it as between Lark's slashes, unless it is recursive or too large."""

    def __init__(self, rules: CharacterRules) -> None:
        self._rules = _reachable(rules)
        characters = {item.symbol for name in self._rules for item in self._items(name) if not item.is_rule}
        if len(characters) > MAX_CHARACTERS:
            raise GrammarError(f"it has more than {MAX_CHARACTERS} different characters")
        require_few_classes(part for character in characters for part in regex_parts(character))
        needs = {
            name: [[item.symbol for item in branch if item.is_rule and item.low] for branch in branches]
            for name, branches in self._rules.items()
        }
        if endless := [name for name in needs.keys() - productive(needs, {}).keys() if not name.isdigit()]:
            raise GrammarError(f"no text completes {min(endless):.80}")
        self.regex = self._as_regex()
        for is_json in (False, True):
            scratch = Rules()
            if found := complaint(scratch.source(self.term(scratch, is_json))):
                raise GrammarError(found[1])

    def term(self, rules: Rules, is_json: bool) -> str:
        """Add the grammar to `rules`. If `is_json`, it is of the text inside a JSON string's quotes."""
        spelled: Callable[[str], str] = escaped_regex if is_json else str
        if self.regex is not None:
            return rules.terminal(f"/{spelled(self.regex)}/")
        names = {name: rules.reserve() for name in self._rules}

        def symbol(item: Item) -> str:
            name = names[item.symbol] if item.is_rule else rules.terminal(f"/{spelled(item.symbol)}/")
            return name + _count(item)

        for name, branches in self._rules.items():
            rules.define(names[name], " | ".join(" ".join(map(symbol, branch)) or '""' for branch in branches))
        return names[START]

    def _items(self, name: str) -> list[Item]:
        return [item for branch in self._rules[name] for item in branch]

    def _as_regex(self) -> str | None:
        uses = {name: {item.symbol for item in self._items(name) if item.is_rule} for name in self._rules}
        texts: dict[str, str] = {}
        depths: dict[str, int] = {}

        def text(item: Item) -> str:
            if not item.is_rule:
                return item.symbol + _count(item)
            is_bare = len(self._rules[item.symbol]) == 1 and not _count(item)
            return texts[item.symbol] if is_bare else f"(?:{texts[item.symbol]}){_count(item)}"

        try:
            for name in TopologicalSorter(uses).static_order():
                size = sum(len(texts[item.symbol]) for item in self._items(name) if item.is_rule)
                depths[name] = 1 + max((depths[each] for each in uses[name]), default=0)
                if size > MAX_PATTERN or depths[name] > MAX_NESTING // 2:
                    return None
                texts[name] = "|".join("".join(map(text, branch)) for branch in self._rules[name])
            escaped_regex(regex := f"(?:{texts[START]})")
        except (CycleError, GrammarError):
            return None
        return regex if sum(map(regex.count, "?*")) <= MAX_OPTIONAL else None


def text_grammar(given: Any) -> TextGrammar:
    """Read the keyword's value. Raises GrammarError with the cause."""
    syntax, definition = (given.get(key) if isinstance(given, dict) else None for key in ("syntax", "definition"))
    if syntax not in tuple(_READERS) or not isinstance(definition, str):
        raise GrammarError("it must have a 'syntax', which is 'lark' or 'regex', and a 'definition'")
    require_short(definition, "it", MAX_PATTERN)
    return _read(syntax, definition)


@owned_cache(32)
def _read(syntax: str, definition: str) -> TextGrammar:
    return TextGrammar(_READERS[syntax](definition))


def _reachable(rules: CharacterRules) -> CharacterRules:
    found, waiting = {}, [START]
    while waiting:
        if (name := waiting.pop()) not in found:
            if name not in rules:
                raise GrammarError(f"{name:.80} is not defined")
            found[name] = [[item for item in branch if item.high != 0] for branch in rules[name]]
            waiting += [item.symbol for branch in found[name] for item in branch if item.is_rule]
    return found


def _count(item: Item) -> str:
    marks = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return marks.get((item.low, item.high), f"{{{item.low},{item.high or ''}}}")
