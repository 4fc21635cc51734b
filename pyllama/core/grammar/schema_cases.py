"""A rewritten JSON Schema, unfolded into cases: each has one type, and no references or choices left at its top."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from pyllama.core.grammar.guidance import MAX_PARTS, Terminal, complaint
from pyllama.core.grammar.lark_rules import ANYTHING, either, json_term, quoted
from pyllama.core.grammar.schema_nodes import PLACE, Deadline, Node, listed, refuse, resolve, type_of
from pyllama.core.grammar.schema_numbers import Numbers
from pyllama.core.grammar.schema_patterns import pattern_terminal, whole_match
from pyllama.core.grammar.schema_rewrite import Rewriter
from pyllama.core.grammar.text_grammar import GRAMMAR
from pyllama.errors import GrammarError
from pyllama.owner import owned_cache

Nodes = tuple[Node, ...]  # schemas that all apply to one value

MAX_LENGTH = 2**31 - 1  # llguidance counts in 32 bits

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_NOTHING: Node = {"enum": []}
_UNFOLDED = {"$ref", "$defs", "allOf", "anyOf", "const", "enum", PLACE}


def decode_json(text: str) -> Any:
    """Raises ValueError for all that is not JSON, such as NaN, or is nested too deeply to read."""

    def refuse_constant(word: str) -> NoReturn:
        raise ValueError(word)

    try:
        return json.loads(text, parse_constant=refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


class Case(NamedTuple):
    """The values of one type that all of `nodes` allow. An integer's type is "number"."""

    type: str
    nodes: Nodes = ()
    constants: tuple[Any, ...] | None = None  # if it is a scalar, and can only be one of these

    @property
    def place(self) -> str:
        return next((str(node[PLACE]) for node in self.nodes if PLACE in node), "#")

    def all(self, key: str) -> list[Any]:
        """The values that its nodes give to a keyword."""
        return [node[key] for node in self.nodes if key in node]

    def limits(self, measure: str) -> tuple[int, int | None]:
        """The least and most "Length", "Items" or "Properties"."""
        return max(self.all(f"min{measure}"), default=0), min(self.all(f"max{measure}"), default=None)

    def numbers(self) -> Numbers:
        return Numbers.of(self.nodes, any("number" not in listed(names) for names in self.all("type")))

    def regexes(self) -> list[str]:
        """Terminals' expressions that its strings all match: of the patterns, and of the grammars that are regular."""
        grammars = [f"/{grammar.regex}/" for grammar in self.all(GRAMMAR) if grammar.regex]
        return [*map(pattern_terminal, self.all("pattern")), *grammars]

    def text(self) -> str:
        """A terminal's expression for its strings, without quotes or escapes."""
        if self.constants is not None:
            return either(map(quoted, self.constants))
        low, high = self.limits("Length")
        parts = self.regexes()
        if low or high is not None:
            parts.append(f"/(?s:.{{{low},{'' if high is None else min(high, MAX_LENGTH)}}})/")
        return f"({' & '.join(parts)})" if parts else ANYTHING

    def json_string(self) -> str:
        """The term in which llguidance compiles its strings' lengths and patterns, as JSON."""
        low, high = self.limits("Length")
        schema: Node = {"type": "string"} | ({"minLength": low} if low else {})
        schema |= {} if high is None else {"maxLength": min(high, MAX_LENGTH)}
        patterns = [{"pattern": f"^{whole_match(pattern)}$"} for pattern in dict.fromkeys(self.all("pattern"))]
        return json_term(schema | ({"allOf": patterns} if patterns else {}))

    def string_problem(self) -> str | None:
        """Why llguidance cannot compile `json_string`, if it cannot."""
        return _problem(self.json_string()) if self.all("pattern") else None

    def has_no_string(self) -> bool:
        low, high = self.limits("Length")
        if low > min(MAX_LENGTH - 1, MAX_LENGTH if high is None else high):
            return True
        if problem := self.string_problem():
            return "Unsatisfiable" in problem
        return bool(self.all(GRAMMAR)) and Terminal(self.text()).is_empty()

    def item(self, index: int) -> Nodes:
        """The schemas of an array's item."""
        return _nodes(
            node["prefixItems"][index] if index < len(node.get("prefixItems", ())) else node.get("items", True)
            for node in self.nodes
        )

    def member(self, name: str | None, patterns: Sequence[str]) -> Nodes:
        """The schemas of a property whose name matches just these patterns. None is a name that is not listed."""
        found = []
        for node in self.nodes:
            own = [node["properties"][name]] if name in node.get("properties", ()) else []
            own += [each for pattern, each in node.get("patternProperties", {}).items() if pattern in patterns]
            found += own or [node.get("additionalProperties", True)]
        return _nodes(found)


class Cases:
    """A schema that is ready to be written as a grammar. If `lenient`, see `left_out` afterwards."""

    def __init__(self, document: Any, lenient: bool) -> None:
        rewriter = Rewriter(document, lenient)
        self.root: Nodes = (rewriter.rewritten(),)
        self.left_out, self.deadline = rewriter.left_out, rewriter.deadline
        self._cases: dict[int, list[Case]] = {}  # by the id of a node, which they or the root keep alive
        self._terminals: dict[str, Terminal] = {}

    def forget(self) -> None:
        """Drop the cases that were found, as a node has changed."""
        self._cases.clear()

    def restart_deadline(self) -> None:
        self.deadline = Deadline()

    def of(self, nodes: Nodes) -> list[Case]:
        """Cases that together allow what all of the nodes do."""
        for node in self.followed(nodes):
            if id(node) not in self._cases:
                self._unfold(node)
        return self._common(map(self._unfolded, nodes))

    def followed(self, nodes: Nodes) -> Nodes:
        """The same schemas, each once, with bare references replaced by their targets."""
        found = {}
        for node in nodes:
            while node.keys() - {PLACE, "$defs"} == {"$ref"}:
                node = resolve(self.root[0], node["$ref"], "#")
            if node.keys() - {PLACE, "$defs"}:
                found[id(node)] = node
        return tuple(found.values())

    def member(self, case: Case, name: str) -> Nodes:
        """The schemas of an object's property."""
        if case.all("propertyNames") and not self.fits(name, self.of(_nodes(case.all("propertyNames")))):
            return (_NOTHING,)
        patterns = [pattern for each in case.all("patternProperties") for pattern in each]
        return case.member(name, [pattern for pattern in patterns if self._is_found(pattern, name)])

    def names(self, case: Case) -> list[Case]:
        """The strings that an object's properties may be called."""
        return [each for each in self.of(_nodes(case.all("propertyNames"))) if each.type == "string"]

    def terminal(self, expression: str) -> Terminal:
        self.deadline.check()
        if expression not in self._terminals:
            self._terminals[expression] = Terminal(expression)
        return self._terminals[expression]

    def fits(self, value: Any, cases: Iterable[Case]) -> bool:
        """Whether a decoded value is in one of the cases."""
        return any(self._fits(value, case) for case in cases if case.type == type_of(value))

    def fits_json(self, text: str, cases: Iterable[Case]) -> bool:
        """Whether a text is JSON, and its value is known to be in one of the cases."""
        try:
            return self.fits(decode_json(text), cases)
        except (ValueError, RecursionError, GrammarError):
            return False

    def _fits(self, value: Any, case: Case) -> bool:
        if case.constants is not None:
            return value in case.constants
        if case.type in ("null", "boolean", "number"):
            return case.type != "number" or case.numbers().holds(value)
        low, high = case.limits({"string": "Length", "array": "Items", "object": "Properties"}[case.type])
        if len(value) < low or (high is not None and len(value) > high):
            return False
        if case.type == "string":
            return all(self.terminal(term).matches(value) for term in case.regexes())
        if case.type == "array":
            return all(self.fits(item, self.of(case.item(at))) for at, item in enumerate(value))
        return all(name in value for names in case.all("required") for name in names) and all(
            self.fits(each, self.of(self.member(case, name))) for name, each in value.items()
        )

    def _is_found(self, pattern: str, text: str) -> bool:
        return self.terminal(pattern_terminal(pattern)).matches(text)

    def _unfold(self, top: Node) -> None:
        """Find the cases of a node, after those of its parts. A chain of references can outrun Python's stack."""
        order, stack, begun, loops = [], [(top, False)], set[int](), set[int]()
        while stack:
            node, has_parts = stack.pop()
            if has_parts:
                begun.remove(id(node))
                order.append(node)
            elif id(node) in begun:
                loops.add(id(node))
            elif id(node) not in self._cases:
                begun.add(id(node))
                self._cases[id(node)] = []
                target = [resolve(self.root[0], node["$ref"], "#")] if "$ref" in node else []
                parts = self.followed((*target, *node.get("allOf", ()), *node.get("anyOf", ())))
                stack += [(node, True), *((part, False) for part in parts)]
        for _ in range(len(loops) + 1):  # each round carries cases over one more reference that leads back
            for node in order:
                self.deadline.check()
                self._cases[id(node)] = self._common(self._conditions(node))

    def _unfolded(self, node: Node) -> list[Case]:
        followed = self.followed((node,))
        return self._cases[id(followed[0])] if followed else [Case(name) for name in _TYPES]

    def _conditions(self, node: Node) -> Iterator[list[Case]]:
        """For each thing that a node asks for, the cases that meet it."""
        if node.keys() - _UNFOLDED:
            types = {name.replace("integer", "number") for name in listed(node.get("type", list(_TYPES)))}
            yield [Case(name, (node,)) for name in _TYPES if name in types]
        if "const" in node:
            yield _constants([node["const"]])
        if "enum" in node:
            yield _constants(node["enum"])
        if "$ref" in node:
            yield self._unfolded(resolve(self.root[0], node["$ref"], "#"))
        yield from map(self._unfolded, node.get("allOf", ()))
        if "anyOf" in node:
            yield _distinct(case for branch in node["anyOf"] for case in self._unfolded(branch))

    def _common(self, conditions: Iterable[list[Case]]) -> list[Case]:
        result = None
        for cases in conditions:
            result = cases if result is None else _distinct(c for a in result for b in cases for c in self._both(a, b))
        return [Case(name) for name in _TYPES] if result is None else result

    def _both(self, a: Case, b: Case) -> Iterator[Case]:
        self.deadline.check()
        if a.type != b.type:
            return
        if a.constants is None and b.constants is None:
            yield Case(a.type, tuple({id(node): node for node in a.nodes + b.nodes}.values()))
            return
        if a.constants is not None and b.constants is not None:
            others = set(b.constants)
            kept = tuple(value for value in a.constants if value in others)
        else:
            kept = tuple(v for v in a.constants or b.constants or () if self._fits(v, b if a.constants else a))
        if kept:
            yield Case(a.type, (), kept)


@owned_cache(256)
def _problem(term: str) -> str | None:
    found = complaint(f"start: {term}")
    return found[1] if found else None


def _nodes(schemas: Iterable[Node | bool]) -> Nodes:
    return tuple(_NOTHING if each is False else each for each in schemas if each is not True)


def _distinct(cases: Iterable[Case]) -> list[Case]:
    found = {}
    for case in cases:
        found[case.type, tuple(map(id, case.nodes)), case.constants] = case
        if len(found) > MAX_PARTS:
            refuse(case.place, f"its choices combine in more than {MAX_PARTS} ways")
    return list(found.values())


def _constants(values: list[Any]) -> list[Case]:
    """Scalars are grouped by type. An array or an object becomes a schema that only it fits."""
    cases = [Case(name, (), found) for name in _TYPES[:4] if (found := tuple(v for v in values if type_of(v) == name))]
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            cases.append(Case("array", ({"prefixItems": items, "items": False, "minItems": len(items)},)))
        elif isinstance(value, dict):
            fields = {name: {"const": each} for name, each in value.items()}
            cases.append(
                Case("object", ({"properties": fields, "required": list(value), "additionalProperties": False},))
            )
    return cases
