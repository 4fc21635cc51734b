"""A JSON Schema as clients send it, rewritten as one that llguidance takes.

The result only ever allows less, so all that it allows is valid. Where less means better, it follows llama.cpp: an
object that lists its properties gets no others, and keywords imply their type.
"""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, Literal

from pyllama.core.grammar.guidance import MAX_PATTERN, require_few_optional
from pyllama.core.grammar.schema_nodes import BRANCHING, LONGEST_PATH, Deadline, Node, as_node, parts, refuse, resolve
from pyllama.core.grammar.schema_one_of import Exclusion
from pyllama.core.grammar.schema_values import narrow_values

MAX_BRANCHES = 256  # of a oneOf, whose pairs are all compared
MAX_ITEMS = 100_000

# Which objects may be closed. One that other schemas describe too must leave room for their properties.
Scope = Literal["all", "nested", "none"]

_KEPT = (
    *("type", "enum", "const", "required", "format", "pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_REFUSED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_COMBINING = ("allOf", *BRANCHING)
_ITEMS = ("items", "prefixItems", "additionalItems")
_UNLISTED = ("additionalProperties", "patternProperties", "propertyNames")
_ASSERTING = {*_KEPT, *_COMBINING, *_ITEMS, *_UNLISTED, "properties", "$ref"}
_IMPLIED_TYPES = {
    **dict.fromkeys(("properties", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
}
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)"  # how pydantic's pattern starts; the number beside it serves as well


class Rewriter:
    def __init__(self, document: Any) -> None:
        self._document, self.deadline = document, Deadline()
        self.patterns: dict[str, str] = {}  # with the place of each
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
        for key in _REFUSED:
            if key in given:
                refuse(path, f"{key!r} cannot be enforced")
        node = {key: given[key] for key in _KEPT if key in given}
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
        if "pattern" in node:
            self._add_pattern(node["pattern"], path)
        narrow_values(node, path)
        _check_counts(node, path)
        return node

    def _add_pattern(self, pattern: str, path: str) -> None:
        require_few_optional(pattern)
        self.patterns.setdefault(pattern, path)
        self._pattern_characters += len(pattern)
        if self._pattern_characters > MAX_PATTERN:
            refuse(path, f"its patterns have more than {MAX_PATTERN} characters in all")

    def _simplified(self, given: Node, path: str) -> Node:
        """Without keywords that add nothing, and those refused ones that others can express."""
        node = dict(given)
        if node.get("not") in ({}, True):
            return {"enum": []}
        if (
            "$ref" in node
            and "type" in node
            and node["type"] == resolve(self._document, node["$ref"], path).get("type")
        ):
            del node["type"]  # llguidance cannot join anything to a reference that recurses
        if node.get("uniqueItems") is False or node.get("maxItems", 2) < 2:
            node.pop("uniqueItems", None)
        if "propertyNames" in node:
            place = f"{path}/propertyNames"
            found = list(parts(self._document, as_node(node["propertyNames"], place), place))
            asked = [(k, v) for part in found for k, v in part.items() if k in _ASSERTING or k in _REFUSED]
            asked = [(k, v) for k, v in asked if k not in ("$ref", "allOf") and (k, v) != ("type", "string")]
            if not asked:
                del node["propertyNames"]
            elif len(asked) == 1 and not node.keys() & {"properties", "patternProperties"}:
                (key, value), each = asked[0], node.get("additionalProperties", True)
                names = [name for name in value if isinstance(name, str)] if key == "enum" else None
                if key == "pattern" or names is not None:
                    del node["propertyNames"]
                    listing = {"patternProperties": {value: each}} if names is None else {}
                    node |= {"properties": dict.fromkeys(names or [], each), "additionalProperties": False, **listing}
        return node

    def _add_children(self, node: Node, given: Node, path: str, scope: Scope) -> None:
        if "patternProperties" in given:
            for pattern in given["patternProperties"]:
                self._add_pattern(pattern, f"{path}/patternProperties")
            scope = "none" if given.get("properties") else scope
        for key in ("properties", "patternProperties"):
            if key in given:
                node[key] = {name: self._node(each, f"{path}/{key}/{name}", scope) for name, each in given[key].items()}
        for key in (*_ITEMS, "additionalProperties"):
            if key in _ITEMS and isinstance(given.get(key), list):
                node[key] = list(self._each(given, key, path, scope))
            elif key in given:
                node[key] = given[key] is not False and self._node(given[key], f"{path}/{key}", scope)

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
            refuse(path, f"'oneOf' has more than {MAX_BRANCHES} branches; use 'anyOf' or 'enum'")
        besides = {key: value for key, value in written.items() if key != "anyOf"}
        for ours, theirs in permutations(range(len(given["oneOf"])), 2):
            branch = {"allOf": [besides, written["anyOf"][ours]]}
            if not Exclusion(result, self._document, path, self.deadline).holds(branch, given["oneOf"][theirs]):
                refuse(path, f"'oneOf' cannot be enforced, as branches {ours} and {theirs} may overlap; use 'anyOf'")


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
    if "type" not in keys and len(implied) == 1:
        node["type"] = implied.pop()
    if "properties" in keys and not keys & {*_UNLISTED, "minProperties"}:
        inherited_first = [*whole[1:], whole[0]] if "allOf" in whole[0] else whole
        names = [name for key in ("properties", "required") for part in inherited_first for name in part.get(key, [])]
        node["properties"] = dict.fromkeys(names, True) | node.get("properties", {})
        node["additionalProperties"] = False


def _check_counts(node: Node, path: str) -> None:
    if node.get("minItems", 0) > MAX_ITEMS:
        refuse(path, f"'minItems' can be at most {MAX_ITEMS}")
    is_open = node.get("additionalProperties") is not False or "patternProperties" in node
    if is_open and node.get("minProperties", 0) > len(node.get("required", [])) + 1:
        refuse(path, "'minProperties' cannot be enforced, as a model may give one name twice")
