"""Repairs a malformed JSON Schema, so that each mistake in it costs only its own keyword."""

from collections.abc import Iterator
from typing import Any

from pyllama.core.grammar.schema_nodes import (
    BRANCHING,
    LONGEST_PATH,
    TYPES,
    Deadline,
    LeftOut,
    Node,
    listed,
    malformed,
    pointed_to,
)
from pyllama.errors import GrammarError

_TYPE_NAMES = {  # as tools that are described in Python, or for another API, have them
    **{name: name for name in TYPES},
    "str": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "none": "null",
}
_NOT_EMPTY = ("type", "enum", *BRANCHING)
_MAPS = ("properties", "patternProperties")
_LISTS = ("allOf", *BRANCHING, "prefixItems", "items")
_SINGLES = ("additionalProperties", "propertyNames", "items", "additionalItems")


def repaired(document: Any, left_out: LeftOut, deadline: Deadline) -> Any:
    """The document, changed in place, without what `as_node` and `resolve` would refuse."""
    top = [document]
    waiting, seen, references = list(_schema_at(top, 0, "#", left_out)), set(), []
    while waiting:
        node, path = waiting.pop()
        if id(node) in seen:
            continue
        deadline.check()
        seen.add(id(node))
        _repair_keywords(node, path, left_out)
        for holder, key, place in _children(node):
            waiting += _schema_at(holder, key, f"{path}/{place}"[:LONGEST_PATH], left_out)
        if "$ref" in node:
            references.append((node, path))
            if isinstance(target := _target(top[0], node), dict):
                waiting.append((target, node["$ref"]))
    grounded: set[int] = set()
    for node, path in references:  # last, since a repair can remove a target
        chain, link = set(), node
        while isinstance(link, dict) and "$ref" in link and id(link) not in chain and id(link) not in grounded:
            chain.add(id(link))
            if not isinstance(target := _target(top[0], link), dict | bool) or id(target) in chain:
                left_out.add(path, "'$ref' leads to no schema")
                del link["$ref"]
                link["unevaluatedProperties"] = True  # its object is left open for the properties that were lost
            link = target
        grounded |= chain
    return top[0]


def _target(document: Any, node: Node) -> Any:
    try:
        return pointed_to(document, node["$ref"], "#")
    except GrammarError:
        return None


def _schema_at(holder: Any, key: str | int, path: str, left_out: LeftOut) -> Iterator[tuple[Node, str]]:
    if not isinstance(holder[key], dict | bool):
        left_out.add(path, "there is no schema")
        holder[key] = True
    if isinstance(holder[key], dict):
        yield holder[key], path


def _children(node: Node) -> Iterator[tuple[Any, str | int, str]]:
    """Where its schemas are held, and the path to each."""
    for key, value in node.items():
        if key in _MAPS:
            yield from ((value, name, f"{key}/{name}") for name in value)
        elif key in _LISTS and isinstance(value, list):
            yield from ((value, at, f"{key}/{at}") for at in range(len(value)))
        elif key in _SINGLES:
            yield node, key, key


def _repair_keywords(node: Node, path: str, left_out: LeftOut) -> None:
    if "type" in node:
        names = [_TYPE_NAMES.get(str(name).lower()) for name in listed(node["type"])]
        if node["type"] is not None and all(names):
            node["type"] = names if isinstance(node["type"], list) else names[0]
    if isinstance(node.get("required"), list) and "required" in malformed(node):
        left_out.add(path, "'required' holds what is not a name")
        node["required"] = [name for name in node["required"] if isinstance(name, str)]
    if "properties" in malformed(node) and node["properties"] != []:  # which names it meant is not known
        node["additionalProperties"] = True
    for key in [*malformed(node), *(key for key in _NOT_EMPTY if node.get(key) == [])]:
        left_out.add(path, f"{key!r} is malformed")
        del node[key]
    _move_enum_to_items(node)
    if node.get("nullable") is True:  # OpenAPI's keyword
        _allow_null(node)


def _move_enum_to_items(node: Node) -> None:
    """An array's `enum` that has no array in it lists the values of its items."""
    types = set(listed(node.get("type", "array" if "items" in node else []))) - {"null"}
    values, items = [one for one in node.get("enum", ()) if one is not None], node.get("items")
    if types == {"array"} and values and not any(isinstance(one, list) for one in values):
        del node["enum"]
        if not isinstance(items, list):
            node["items"] = {"enum": values} | (items if isinstance(items, dict) else {})


def _allow_null(node: Node) -> None:
    for key, null in (("type", "null"), ("enum", None), *((key, {"type": "null"}) for key in BRANCHING)):
        if key in node:
            node[key] = [*listed(node[key]), null]
    if others := {key: node.pop(key) for key in ("allOf", "$ref", "const") if key in node}:
        node["allOf"] = [{"anyOf": [others, {"type": "null"}]}]
