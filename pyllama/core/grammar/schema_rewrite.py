"""A JSON Schema as clients send it, rewritten with fewer keywords.

Unless it is lenient, the result only ever allows less, so all that it allows is valid. Where less means better, it
follows llama.cpp: an object that lists its properties gets no others, and keywords imply their type.
"""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, Literal

from pyllama.core.grammar.guidance import MAX_PATTERN
from pyllama.core.grammar.schema_formats import INTEGER_FORMATS, STRING_FORMATS
from pyllama.core.grammar.schema_nodes import (
    BRANCHING,
    LONGEST_PATH,
    MAX_ITEMS,
    PLACE,
    Deadline,
    LeftOut,
    Node,
    as_node,
    listed,
    parts,
    refuse,
    resolve,
)
from pyllama.core.grammar.schema_one_of import Exclusion
from pyllama.core.grammar.schema_patterns import require_enforceable
from pyllama.core.grammar.schema_repair import repaired
from pyllama.core.grammar.text_grammar import GRAMMAR, text_grammar
from pyllama.errors import GrammarError

MAX_BRANCHES = 256  # of a oneOf, whose pairs are all compared

# Which objects may be closed. One that other schemas describe too must leave room for their properties.
Scope = Literal["all", "nested", "none"]

_KEPT = (
    *("type", "enum", "const", "required", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_COMBINING = ("allOf", *BRANCHING)
_ITEMS = ("items", "prefixItems", "additionalItems")
_UNLISTED = ("additionalProperties", "patternProperties")
_ASSERTING = {
    *_KEPT,
    *_COMBINING,
    *_ITEMS,
    *_UNLISTED,
    "properties",
    "propertyNames",
    "pattern",
    "format",
    "$ref",
    GRAMMAR,
}
_IMPLIED_TYPES = {
    **dict.fromkeys(("properties", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength", GRAMMAR), "string"),
}
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)"  # how pydantic's pattern starts; the number beside it serves as well


class Rewriter:
    def __init__(self, document: Any, lenient: bool) -> None:
        self.deadline, self.left_out = Deadline(), LeftOut(lenient)
        self._document = repaired(document, self.left_out, self.deadline) if lenient else document
        self._patterns: set[str] = set()  # that can be enforced
        self._pattern_characters = 0
        self._names: dict[tuple[str, Scope], str] = {}
        self._unwritten: list[tuple[str, Scope, str]] = []
        self._grounded: set[str] = set()  # references that lead to more than references
        self._choices: list[tuple[Node, Node, str]] = []  # each oneOf as given and as written

    def rewritten(self) -> Node:
        result, definitions = self._node(self._document, "#", "all"), {}
        while self._unwritten:
            reference, scope, path = self._unwritten.pop()
            target = resolve(self._document, reference, path)
            definitions[self._names[reference, scope]] = self._node(target, reference, scope)
        result["$defs"] = definitions
        for given, written, path in self._choices:
            self._check_one_of(result, given, written, path)
        return result

    def _node(self, schema: Any, path: str, scope: Scope) -> Node:
        self.deadline.check()
        path = path[:LONGEST_PATH]  # each child's would copy a huge name
        given = self._simplified(as_node(schema, path), path)
        for key in _UNENFORCEABLE:
            if key in given and not (key.startswith("unevaluated") and given[key] is True):
                self.left_out.add(path, f"{key!r} cannot be enforced")
        node: Node = {key: given[key] for key in _KEPT if key in given} | {PLACE: path}
        keys = given.keys() & _ASSERTING
        is_joint = bool(keys & {*_COMBINING, "$ref"}) and (len(keys) > 1 or len(given.get("allOf", [])) > 1)
        is_own = scope == "all" and (is_joint or not keys & {*_COMBINING, "$ref"})
        whole = list(parts(self._document, given, path, _COMBINING)) if is_own else []
        if scope == "all" and is_joint:
            scope = "none" if _overlap(whole) else "nested"
        self._add_children(node, given, path, "none" if scope == "none" else "all")
        self._add_parts(node, given, path, scope)
        if is_own:
            _close(node, whole)
        if "pattern" in given and self._can_enforce(given["pattern"], path):
            node["pattern"] = given["pattern"]
        if "format" in given:
            self._add_format(node, given["format"], path)
        if GRAMMAR in given:
            try:
                node[GRAMMAR] = text_grammar(given[GRAMMAR])
            except GrammarError as error:
                self.left_out.add(path, f"the {GRAMMAR!r} cannot be enforced: {error}")
        for key in ("minItems", "minProperties"):
            if node.get(key, 0) > MAX_ITEMS:
                self.left_out.add(path, f"{key!r} can be at most {MAX_ITEMS}")
                del node[key]
        return node

    def _can_enforce(self, pattern: str, path: str) -> bool:
        if pattern not in self._patterns:
            self.deadline.check()
            try:
                if self._pattern_characters + len(pattern) > MAX_PATTERN:
                    raise GrammarError(f"the schema's patterns have more than {MAX_PATTERN} characters in all")
                require_enforceable(pattern)
            except GrammarError as error:
                self.left_out.add(path, f"the 'pattern' cannot be enforced: {error}")
                return False
            self._patterns.add(pattern)
            self._pattern_characters += len(pattern)
        return True

    def _add_format(self, node: Node, format: str, path: str) -> None:
        if meaning := STRING_FORMATS.get(format) or INTEGER_FORMATS.get(format):
            node.setdefault("allOf", []).append(meaning)
        elif format not in STRING_FORMATS and "string" in listed(node.get("type", "string")):
            self.left_out.add(path, f"the 'format' {format!r:.80} cannot be enforced; give a 'pattern' in its place")

    def _simplified(self, given: Node, path: str) -> Node:
        """Without keywords that add nothing."""
        node = dict(given)
        if node.get("not") in ({}, True):
            return {"enum": []}
        if (
            "$ref" in node
            and "type" in node
            and node["type"] == resolve(self._document, node["$ref"], path).get("type")
        ):
            del node["type"]  # so that the target is not taken for one part of several
        if node.get("uniqueItems") is False or node.get("maxItems", 2) < 2:
            node.pop("uniqueItems", None)
        return node

    def _add_children(self, node: Node, given: Node, path: str, scope: Scope) -> None:
        if "propertyNames" in given:
            node["propertyNames"] = self._node(given["propertyNames"], f"{path}/propertyNames", "none")
        if patterns := given.get("patternProperties"):
            kept = {p: each for p, each in patterns.items() if self._can_enforce(p, f"{path}/patternProperties")}
            # Without one of the patterns, nothing tells which properties are additional.
            given = given | {"patternProperties": kept} | ({} if kept == patterns else {"additionalProperties": True})
            scope = "none" if given.get("properties") or len(kept) > 1 else scope
        for key in ("properties", "patternProperties"):
            if key in given:
                node[key] = {name: self._node(each, f"{path}/{key}/{name}", scope) for name, each in given[key].items()}
        first, rest = ("items", "additionalItems") if isinstance(given.get("items"), list) else ("prefixItems", "items")
        if first in given:
            node["prefixItems"] = list(self._each(given, first, path, scope))
        for ours, key in (("items", rest), ("additionalProperties", "additionalProperties")):
            if key in given:
                node[ours] = given[key] is not False and self._node(given[key], f"{path}/{key}", scope)

    def _add_parts(self, node: Node, given: Node, path: str, scope: Scope) -> None:
        if "$ref" in given:
            self._check_reference(given, path)
            if (given["$ref"], scope) not in self._names:
                self._names[given["$ref"], scope] = str(len(self._names))
                self._unwritten.append((given["$ref"], scope, path))
            node["$ref"] = f"#/$defs/{self._names[given['$ref'], scope]}"
        if "allOf" in given:
            node["allOf"] = list(self._each(given, "allOf", path, scope))
        if "oneOf" in given:
            node["anyOf"] = list(self._each(given, "oneOf", path, scope))
            self._choices.append((given, node, path))
        if "anyOf" in given:
            branches = [each for each in given["anyOf"] if not _is_decimal_as_text(each)] or given["anyOf"]
            choice = {"anyOf": list(self._each({"anyOf": branches}, "anyOf", path, scope))}
            node |= {"allOf": [*node.get("allOf", []), choice]} if "oneOf" in given else choice

    def _check_reference(self, node: Node, path: str) -> None:
        followed = set()
        while "$ref" in node and node["$ref"] not in self._grounded:
            if node["$ref"] in followed:
                refuse(path, "'$ref' leads back to itself")
            followed.add(node["$ref"])
            node = resolve(self._document, node["$ref"], path)
        self._grounded |= followed

    def _each(self, given: Node, key: str, path: str, scope: Scope) -> Iterator[Node]:
        return (self._node(each, f"{path}/{key}/{at}", scope) for at, each in enumerate(given[key]))

    def _check_one_of(self, result: Node, given: Node, written: Node, path: str) -> None:
        labels = [branch.get("const") if isinstance(branch, dict) else None for branch in given["oneOf"]]
        if len({label for label in labels if isinstance(label, str)}) == len(labels):
            return  # an enum with titles, which may be long
        if len(given["oneOf"]) > MAX_BRANCHES:
            self.left_out.add(path, f"'oneOf' has more than {MAX_BRANCHES} branches; use 'anyOf' or 'enum'")
            return
        besides = {key: value for key, value in written.items() if key != "anyOf"}
        for ours, theirs in permutations(range(len(given["oneOf"])), 2):
            branch = {"allOf": [besides, written["anyOf"][ours]]}
            if not Exclusion(result, self._document, path, self.deadline).holds(branch, given["oneOf"][theirs]):
                problem = f"'oneOf' cannot be enforced, as branches {ours} and {theirs} may overlap; use 'anyOf'"
                self.left_out.add(path, problem)
                return


def _is_decimal_as_text(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL_AS_TEXT)


def _overlap(whole: list[Node]) -> bool:
    """Whether two parts of a schema may describe the same property or item."""
    names = [name for part in whole for name in part.get("properties", {})]
    others = [key for part in whole for key in (*_ITEMS, *_UNLISTED) if not isinstance(part.get(key, True), bool)]
    has_values = any("enum" in part or "const" in part for part in whole)
    return has_values or len(set(names)) < len(names) or len(others) + bool(names) > 1


def _close(node: Node, whole: list[Node]) -> None:
    keys = {key for part in whole for key in part}
    if keys & {"enum", "const"}:
        return
    implied = {_IMPLIED_TYPES[key] for key in keys & _IMPLIED_TYPES.keys()}
    if any(part.get("format") in INTEGER_FORMATS for part in whole):
        implied = {"integer"}
    if "type" not in keys and len(implied) == 1:
        node["type"] = implied.pop()
    if "properties" not in keys or keys & {*_UNLISTED} or any(part.get("unevaluatedProperties") for part in whole):
        return
    inherited_first = [*whole[1:], whole[0]] if "allOf" in whole[0] else whole
    names = [name for key in ("properties", "required") for part in inherited_first for name in part.get(key, [])]
    listing = dict.fromkeys([*names, *(name for part in whole for name in _conditional_names(part))], True)
    if len(listing) >= max(part.get("minProperties", 0) for part in whole):
        node["properties"] = listing | node.get("properties", {})
        node["additionalProperties"] = False


def _conditional_names(schema: Any, is_conditional: bool = False) -> Iterator[str]:
    """The properties that conditions ask for. Where those are left out, an object must still have room for them."""
    if isinstance(schema, list):
        yield from (name for name in schema if isinstance(name, str))
    if not isinstance(schema, dict):
        return
    inner = [schema.get("then"), schema.get("else")] if "if" in schema else []
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        inner += schema[key].values() if isinstance(schema.get(key), dict) else []
    if is_conditional:
        inner += [schema.get("required"), list(names) if isinstance(names := schema.get("properties"), dict) else None]
    for each in inner:
        yield from _conditional_names(each, True)
